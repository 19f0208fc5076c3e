"""How large a run is: which cells it has, and how many images each gets."""

import math
from dataclasses import dataclass

from preimage.errors import require
from preimage.paper import cells
from preimage.paper.cells import Cell
from preimage.paper.columns import ATLASES, DEFENSE_GAN, GAN, PUBLISHED

_ROUND_COUNTS = (10, 20, 30, 50, 100, 200, 300, 500, 1000, 2000, 3000, 5000)
_LEAST_AUDITED = 30
# Few cells decide the claims about the solver, so they get more time than the rest.
_SOLVER_TURNS = 5
_FULL_SAMPLE_SECONDS = 300


@dataclass(frozen=True)
class Scale:
    cell_seconds: float = 1.0
    """A cell gets about as many images as two cores manage in this time."""
    full: bool = False
    """The paper's counts, and audits of the GAN models and Defense-GAN."""
    limit: int | None = None
    full_within: float = 0
    """As `full`, but a cell that would then take over this many seconds keeps its subset."""

    def __post_init__(self) -> None:
        require(0 < self.cell_seconds < math.inf, "a cell needs a finite time, over 0 seconds")
        require(self.limit is None or self.limit > 0, "the limit must be 1 or more")
        require(self.full_within >= 0, "full-within must be 0 seconds or more")
        require(not (self.full and self.full_within), "choose one of full and full-within")

    def images(self, cell: Cell) -> int:
        is_solver_run = cell.measure in (cells.SOLVER_RUN, cells.NO_PRIOR)
        seconds = self.cell_seconds * (_SOLVER_TURNS if is_solver_run else 1)
        if self.full:
            # At the paper's counts, the published solver and the audits would take days.
            is_sampled = cell.column == PUBLISHED or cell.measure == cells.AUDIT
            seconds = max(seconds, _FULL_SAMPLE_SECONDS) if is_sampled else math.inf
        count = cell.papers_images
        if count * cell.milliseconds > 1000 * max(seconds, self.full_within):
            least = _LEAST_AUDITED if cell.measure == cells.AUDIT else _ROUND_COUNTS[0]
            most = max(1000 * seconds / cell.milliseconds, least)
            count = max(size for size in _ROUND_COUNTS if size <= most)
        return min(count, self.limit or count)

    def includes(self, cell: Cell) -> bool:
        if cell.measure == cells.PROVED:
            return cell.column in ATLASES
        if cell.measure == cells.AUDIT and cell.column in (GAN, DEFENSE_GAN):
            return self.full or self.full_within > 0
        return (cell.measure, cell.column) != (cells.AUDIT, PUBLISHED)
