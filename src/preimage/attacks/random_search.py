"""Random search, which reads scores but no gradient, and so should never beat one."""

import math

import torch
from torch import Tensor

from preimage.attacks.best import Best, leads_of
from preimage.attacks.sparse.steps import mutated, square_masks
from preimage.targets.calls import Model, checked, scores_of
from preimage.threats import Selective, Threat, per_image

# Several proposals for an image are tried at once, until a batch has about this many values.
_BATCH_VALUES = 100_000
_MOST_PROPOSALS = 16
_LONGEST_RUN = 5000


def random_sampling(
    model: Model, x: Tensor, y: Tensor, threat: str | Threat, *, samples: int = 1000
) -> Tensor:
    """The most harmful of `samples` random points on the edge of the threat."""
    x, y, threat = checked(x, y, threat)
    best = Best(x, y)
    for _ in range(samples):
        if not len(left := (best.leads <= 0).nonzero()[:, 0]):
            break
        point = threat.random_edge(x[left])
        best.offer(point, scores_of(model, point), left)
    return best.points


def square(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    queries: int = 5000,
    start: Tensor | None = None,
    done: int = 0,
) -> Tensor:
    """The Square attack (Andriushchenko et al., 2020), for images of any shape.

    Each query changes one square window, and is kept if it raises the margin. The windows shrink
    as the queries add up. To go on from an earlier result, give it as `start`, with the queries
    that it has `done`. In L1, L0 and patches, it makes the proposals of Sparse-RS instead.
    """
    x, y, threat = checked(x, y, threat)
    best = Best(x, y)
    if len(x):
        stripes = torch.randn_like(x[:, :, :1]).sign().expand_as(x)
        point = threat.project(x + threat.radius * threat.steepest(stripes), x)
        point = threat.random_edge(x) if isinstance(threat, Selective) else point
        point = point if start is None else threat.project(start, x)
        best.offer(point, scores_of(model, point))
    end, done = done + queries, done + 1
    while done < end and len(left := (best.leads <= 0).nonzero()[:, 0]):
        # Early on, most proposals help, and all but one of a round would be wasted.
        tries = min(_BATCH_VALUES // (len(left) * x[0].numel()), _MOST_PROPOSALS, done // 20)
        tries = max(1, min(tries, end - done))
        rows = left.repeat(tries)
        points = _changed(best.points[rows], x[rows], threat, done / max(end, _LONGEST_RUN / 2))
        scores = scores_of(model, points)
        chosen = leads_of(scores, y[rows]).view(tries, -1).argmax(0) * len(left)
        chosen += torch.arange(len(left), device=x.device)
        best.offer(points[chosen], scores[chosen], left)
        done += tries
    return best.points


def _changed(point: Tensor, x: Tensor, threat: Threat, progress: float) -> Tensor:
    """`point`, pushed up or down in each channel of one random window."""
    if isinstance(threat, Selective):
        return mutated(threat, point, x, progress)
    count, channels, height, width = x.shape
    share = 0.5 / (1 + 300 * progress)
    side = math.sqrt(share * height * width) * (0.6 + 0.8 * x.new_empty(count, 1).uniform_())
    mask = square_masks(side.round_().clamp_(min=1), height, width)
    signs = x.new_empty(count, channels, 1, 1).normal_().sign_()
    if not threat.is_box:
        length = threat.radius * (0.1 + 0.9 * x.new_empty(count).uniform_()) * share**0.25
        return threat.project(point + per_image(length, x) * threat.steepest(signs * mask), x)
    # A window that is at that corner already would waste its query.
    up = (x + threat.radius * signs).clamp_(0, 1)
    is_same = ((up - point).abs_() * mask).flatten(1).amax(1) < 1e-6
    signs = signs.where(~per_image(is_same, x), -signs)
    return torch.where(mask, (x + threat.radius * signs).clamp_(0, 1), point)
