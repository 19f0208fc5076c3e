"""Trying a patch in every place."""

import itertools
import math

import torch
from torch import Tensor

from preimage.attacks.best import Best
from preimage.attacks.gradient import SAFE_LEAD, climb
from preimage.attacks.losses import margin
from preimage.attacks.sweep import sweep
from preimage.errors import require
from preimage.targets.calls import Model, checked
from preimage.threats import Patch, Threat

_LEAST_BATCH = 128


def patch_sweep(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    queries: int = 8000,
    places: int = 8,
    steps: int = 10,
) -> Tensor:
    """Try a solid patch of each corner of the colour cube in every place, or in as even a spread
    of them as `queries` allow. Then take gradient `steps` within the most harmful `places`.
    """
    x, y, threat = checked(x, y, threat)
    require(isinstance(threat, Patch), f"patch_sweep needs a patch, not {threat}")
    assert isinstance(threat, Patch)
    colours, corners = solid_patches(threat, x, queries)
    masks = threat.mask(corners, x.shape)

    def painted(rows: Tensor, options: Tensor) -> Tensor:
        return colours[options % len(colours)].where(masks[options // len(colours)], x[rows])

    leads = sweep(model, y, painted, len(colours) * len(masks), max(len(x), _LEAST_BATCH))
    reached, colour = leads.unflatten(1, (len(masks), -1)).max(2)
    best, rows = Best(x, y), torch.arange(len(x), device=x.device)
    for place in reached.topk(min(places if steps else 1, len(masks))).indices.T:
        point = painted(rows, place[rows] * len(colours) + colour[rows, place[rows]])
        for step in range(steps + 1 if steps and len(rows) else 0):
            scores, gradient = climb(model, point, lambda s: margin(s, y[rows]))  # noqa: B023
            best.offer(point, scores, rows)
            length = (1 - step / steps) ** 1.5
            point = (point + length * gradient.sign() * masks[place[rows]]).clamp(0, 1)
        if not steps:
            return point
        rows = (best.leads < SAFE_LEAD).nonzero()[:, 0]
    return best.points


def solid_patches(threat: Patch, x: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """The colours `[K, C, 1, 1]` and the places of a sweep of at most about `queries`."""
    channels, sides = x.shape[1], x.shape[2:]
    corners = list(itertools.product((0, 1), repeat=min(channels, 3)))
    colours = x.new_tensor(corners)[:, torch.arange(channels) % 3, None, None]
    counts = [max(side - int(threat.radius), 0) + 1 for side in sides]
    share = min(1, math.sqrt(queries / (len(colours) * math.prod(counts))))
    down, across = (torch.linspace(0, n - 1, max(1, int(n * share))).round().long() for n in counts)
    return colours, (down[:, None] * counts[1] + across).flatten().to(x.device)
