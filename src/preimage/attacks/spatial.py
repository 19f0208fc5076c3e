"""Rotations and shifts: a sweep of a grid of poses (Engstrom et al., 2019), and then a search.

A pose is given as shares `[N, 3]` of the threat's limits, from −1 to 1.
"""

import torch
from torch import Tensor

from preimage.attacks.sweep import sweep
from preimage.errors import require
from preimage.targets.calls import Model, checked
from preimage.threats import Spatial, Threat

_LEAST_BATCH = 128
_FINEST_STEP, _STARTS, _TRIES = 0.25, 4, 8


def spatial(
    model: Model, x: Tensor, y: Tensor, threat: str | Threat, *, queries: int = 4000
) -> Tensor:
    """The images in the most harmful poses that `search_poses` finds."""
    x, y, threat = checked(x, y, threat)
    require(isinstance(threat, Spatial), f"spatial needs a rotation or a shift, not {threat}")
    assert isinstance(threat, Spatial)
    shares = pose_grid(threat, queries).to(x)
    return threat.moved(x, search_poses(model, x, y, threat, shares, rounds=6))


def pose_grid(threat: Spatial, most: float) -> Tensor:
    """`[K, 3]`, the nearest first: the limits, and every multiple of a step in degrees and pixels.

    The step is the least power of 2, from a quarter up, that gives at most `most` poses.
    """
    limits, step = [threat.radius * part for part in threat.unit], _FINEST_STEP
    while step < max(limits) and torch.tensor(limits).div(step).ceil().mul(2).add(1).prod() > most:
        step *= 2
    halves = [
        torch.arange(0, limit + step, step).clamp(max=limit) / (limit or 1) for limit in limits
    ]
    grid = torch.cartesian_prod(*(torch.cat([-half, half]).unique() for half in halves))
    return grid[grid.abs().amax(1).argsort(stable=True)]


def search_poses(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Spatial,
    grid: Tensor,
    rounds: int = 0,
    enough: float = 0.0,
) -> Tensor:
    """Each image's first pose of the `grid` at which a rival leads by over `enough`. Failing that,
    the most harmful one, after `rounds` of random search around the best few.
    """
    size = max(len(x), _LEAST_BATCH)

    def best_of(index: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        def moved(rows: Tensor, options: Tensor) -> Tensor:
            return threat.moved(x[index[rows]], shares[rows, options])

        leads = sweep(model, y[index], moved, shares.shape[1], size, enough)
        leads, order = leads.topk(min(_STARTS, len(grid)))
        return leads, shares.take_along_dim(order[..., None], 1)

    leads, best = best_of(torch.arange(len(x), device=x.device), grid.expand(len(x), -1, -1))
    spacing = grid.new_tensor([2 / len(axis.unique()) for axis in grid.T])
    for turn in range(rounds):
        index = (leads[:, 0] <= 0).nonzero()[:, 0]
        tried = best[index].repeat(1, _TRIES, 1)
        tried[:, best.shape[1] :] += (
            0.6**turn * spacing * torch.randn_like(tried[:, best.shape[1] :])
        )
        leads[index], best[index] = best_of(index, tried.clamp_(-1, 1))
    return best[:, 0]
