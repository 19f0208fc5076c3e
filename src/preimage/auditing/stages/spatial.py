"""The one stage for rotations and shifts, and its control. Neither needs a gradient."""

import torch
from torch import Tensor

from preimage.attacks.gradient import SAFE_LEAD
from preimage.attacks.spatial import pose_grid, search_poses
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.threats import Spatial

_NAME, _ROUNDS = "sweep of poses", 6
CONTROL_POSES = 300


def _threat(search: Search) -> Spatial:
    assert isinstance(search.threat, Spatial)
    return search.threat


def _grid(search: Search, most: float = torch.inf) -> Tensor:
    return pose_grid(_threat(search), min(most, search.effort.queries // 10 // search.view.draws))


def _attack(search: Search, name: str, index: Tensor, grid: Tensor, rounds: int) -> None:
    # One lucky draw of a random model must not stop its sweep.
    enough = torch.inf if search.is_random else SAFE_LEAD / 5
    for rows in index.split(search.referee.batch_size):
        x, y = search.x[rows], search.y[rows]
        shares = search_poses(search.guarded, x, y, _threat(search), grid.to(x), rounds, enough)
        search.referee.judge_poses(name, shares, rows)


def _sweep(search: Search, index: Tensor) -> None:
    most = search.queries_each(index, 0.6)
    grid = _grid(search, most)
    _attack(search, _NAME, index, grid, _ROUNDS if most > 500 else 0)
    search.queried[index] = len(grid) == len(_grid(search))


def try_random_poses(search: Search, sample: Tensor) -> int:
    """How many of the survivors at `sample` break in poses off the grid."""
    count = min(CONTROL_POSES, search.queries_each(sample, 0.8))
    _attack(search, "random poses", sample, 2 * torch.rand(max(count, 1), 3) - 1, 0)
    return int((search.referee.accuracy[sample] < 0.5).sum())


POSE_SWEEP = Stage(_NAME, _sweep, lambda _: True, lambda s: len(_grid(s)), tests_proofs=True)
