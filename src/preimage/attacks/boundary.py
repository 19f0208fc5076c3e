"""A search along the decision boundary, in which only labels decide what is kept.

It is of the family of HopSkipJump (Chen et al., 2020) and GeoDA (Rahmati et al., 2020): estimate
the boundary's normal, step towards the closest point that this implies, and bisect back.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from preimage.threats import Threat, per_image
from preimage.threats.l2 import unit

Oracle = Callable[[Tensor, Tensor], Tensor]
"""Takes points, and the row of the image that each belongs to. Says which fool the model."""
Normal = Callable[[Tensor, Tensor], Tensor]
"""The same arguments, for points on the boundary. Returns directions that lead across it."""

QUERIES_A_STEP = 9
_SAMPLE_VALUES = 4_000_000
# Classifiers respond most to broad patterns, of which there are fewer to try.
_NOISE_VALUES = (200, 800, 800, 800, 3000)
REACH = 3


def bisect(
    fools: Oracle, right: Tensor, wrong: Tensor, rows: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Two close points on each line from `right` to `wrong`, one on either side of a boundary."""
    for _ in range(steps if len(rows) else 0):
        middle = (right + wrong) / 2
        is_wrong = per_image(fools(middle, rows), middle)
        right, wrong = right.where(is_wrong, middle), middle.where(is_wrong, wrong)
    return right, wrong


def beyond(fools: Oracle, x: Tensor, points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where each change fools the model once it is up to `REACH` times as long, and if it does."""
    ends = x.lerp(points, REACH).clamp(0, 1)
    is_found = fools(ends, rows)
    ends[is_found] = bisect(fools, points[is_found], ends[is_found], rows[is_found], 4)[1]
    return ends, is_found


def broad_noise(like: Tensor) -> Tensor:
    """Gaussian noise of that shape `[N, C, H, W]`, drawn on a grid of a random fineness."""
    count, channels, *sides = like.shape
    values = _NOISE_VALUES[int(torch.randint(len(_NOISE_VALUES), ()))]
    fineness = min(1, (values / like[0].numel()) ** 0.5)
    noise = like.new_empty(count, channels, *(math.ceil(fineness * side) for side in sides))
    return functional.interpolate(noise.normal_(), sides, mode="bilinear")


def walk(
    fools: Oracle,
    x: Tensor,
    start: Tensor,
    rows: Tensor,
    threat: Threat,
    normal: Normal,
    steps: int,
) -> Tensor:
    """From `start`, which fools the model, to points that do so nearer to `x`.

    An image stops once it is inside the threat.
    """
    point, velocity = start.clone(), torch.zeros_like(x)
    share = per_image(x.new_full((len(x),), 0.5), x)
    for step in range(steps):
        size = threat.size(point - x)
        if not len(left := (size > 0.98 * threat.radius).nonzero()[:, 0]):
            break
        # The boundary bends, so old estimates fade; ever more slowly, as the steps get shorter.
        velocity[left] = (1 - 3 / (step + 6)) * velocity[left] + unit(
            normal(point[left], rows[left])
        )
        aim = x[left] + per_image(size[left], x) * threat.steepest(velocity[left], x[left])
        aim, moved, trying = aim.clamp(0, 1), point[left], torch.arange(len(left), device=x.device)
        for _ in range(3):
            tried = point[left[trying]].lerp(aim[trying], share[left[trying]])
            is_wrong = fools(tried, rows[left[trying]])
            moved[trying[is_wrong]] = tried[is_wrong]
            share[left[trying]] *= per_image(torch.where(is_wrong, 1.3, 0.5), x)
            if not len(trying := trying[~is_wrong]):
                break
        share.clamp_(0.03, 0.8)
        point[left] = bisect(fools, moved.lerp(x[left], share[left]), moved, rows[left], 6)[1]
    return point


class SampledNormal:
    """The normal from labels alone: the mean of the random offsets that fool the model."""

    def __init__(self, fools: Oracle, x: Tensor, samples: int) -> None:
        """`x` holds the clean image of every row."""
        self.fools, self.x, self.samples = fools, x, samples
        self.depth = x.new_zeros(len(x))
        """How far along the change the samples are centred, so that half of them fool."""

    def __call__(self, points: Tensor, rows: Tensor) -> Tensor:
        size = max(1, _SAMPLE_VALUES // (self.samples * points[0].numel()))
        return torch.cat(list(map(self._estimate, points.split(size), rows.split(size))))

    def _estimate(self, points: Tensor, rows: Tensor) -> Tensor:
        change, count = points - self.x[rows], len(points)
        noise = broad_noise(points[:1].expand(count * self.samples, -1, -1, -1))
        # The pixels that matter lie near those that have been changed.
        nearby = functional.avg_pool2d(change.square(), 5, 1, 2).sqrt()
        nearby /= nearby.amax((1, 2, 3), True).clamp(min=1e-12)
        noise = noise.unflatten(0, (count, -1)).mul_((nearby + 0.05).sqrt()[:, None])
        length = 0.4 * change.flatten(1).norm(dim=1) / noise[:, 0].flatten(1).norm(dim=1)
        centres = points + per_image(self.depth[rows], points) * change
        tried = noise.mul_(per_image(length, noise)).add_(centres[:, None]).clamp_(0, 1)
        votes = self.fools(tried.flatten(0, 1), rows.repeat_interleave(self.samples))
        votes = votes.view(count, -1).to(points)
        self.depth[rows] += 0.1 * (0.5 - votes.mean(1))
        votes -= votes.mean(1, keepdim=True)
        return (votes[:, None] @ tried.flatten(2)).view_as(points)
