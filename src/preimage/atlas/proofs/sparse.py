"""What the proofs for L0, L1 and patches share. docs/proofs.md derives them."""

from typing import ClassVar

import torch
from torch import Tensor

from preimage.atlas.proofs.prover import Pairs, Prover
from preimage.atlas.proofs.quick_bounds import Screen, by_pixel


class SparseProver(Prover):
    """For a threat that is worth at most `budget` pixels moved across their whole range."""

    first_goal = None
    is_whole: ClassVar[bool] = True
    """Whether the radius is a whole number, and a pixel's channels change together."""
    power: ClassVar[int] = 1
    """The budget is the radius to this power."""

    def prepare(self, x: Tensor) -> None:
        self.shape, self.pair_images = x.shape[1:], 16 + 2 * self.charts.rank
        self.channels = x.shape[1] if self.is_whole else 1

    def by_pixel(self, values: Tensor) -> Tensor:
        return by_pixel(values, self.channels)

    def screen(self, rows: slice, goal: Tensor, search: bool) -> tuple[Screen, Tensor]:
        pixels = self.pixels[rows]
        reach = (goal**self.power * self.channels).clamp(max=pixels.shape[1]).sqrt()
        screen = self.screen_at(rows, pixels, reach)
        return screen, screen.budgets(pixels, self.channels, self.is_whole) ** (1 / self.power)

    def radius(self) -> Tensor:
        return self._lower(self.largest, True) if self.is_whole else super().radius()

    def largest_radius(self, pairs: Pairs, quick: Tensor, goal: Tensor) -> Tensor:
        """Doubles the radius that the screen proved until that fails, and then bisects."""
        proved = (quick.ceil() - 1).clamp(min=0) if self.is_whole else quick.clone()
        failed = goal + self.is_whole
        proved = proved.nan_to_num(0).minimum(goal)
        while True:
            middle = torch.minimum((proved + failed) / 2, 2 * proved + 1)
            middle = middle.floor() if self.is_whole else middle
            if not len(left := (middle - proved > 0.002 * middle + 1e-4).nonzero()[:, 0]):
                return proved
            is_safe = self.holds(pairs[left], middle[left], True)
            proved[left] = middle[left].where(is_safe, proved[left])
            failed[left] = failed[left].where(is_safe, middle[left])
