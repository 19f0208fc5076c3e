"""Proofs for whole images: screen every rival, then settle the rest, the most dangerous first."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from preimage.atlas.charts import UNIT_ROUNDOFF, Charts
from preimage.atlas.encoders.base import Encoder
from preimage.atlas.pair_margins import PairMargins
from preimage.atlas.proofs.quick_bounds import Screen

# One lost pair settles an image, or lowers its goal, so the worst rivals go first.
_RIVALS_IN_TURN = (1, 6, None)
_SCREEN_ELEMENTS, _PAIR_ELEMENTS = 1_000_000, 1_200_000


@dataclass(frozen=True)
class Pairs:
    """The open questions of a proof: can this rival chart overtake this image's class?"""

    charts: Charts
    pixels: Tensor
    """`[P, n]`, the image of each pair."""
    own: Tensor
    """`[P, T]`, its class's best charts."""
    rival: Tensor

    def __len__(self) -> int:
        return len(self.rival)

    def __getitem__(self, index: Tensor) -> "Pairs":
        parts = self.pixels, self.own, self.rival
        return Pairs(self.charts, *(part.index_select(0, index) for part in parts))

    def pair_margins(self, own_count: int) -> PairMargins:
        return PairMargins(self.charts, self.own[:, :own_count], self.rival[:, None])

    def are_lost(self, features: Tensor) -> Tensor:
        """Whether the rival beats every own chart at `features [P, n]`, so that no proof exists."""
        points = self.charts.coordinates(features)[:, None]
        return self.pair_margins(self.own.shape[1]).at(points).margins.amax((1, 2)) < 0


class Prover(ABC):
    """Proves that the predictions for `x [N, C, H, W]` hold around it, for one kind of threat."""

    is_trainable: ClassVar[bool] = False
    """Whether the training loss has a worst change for this threat."""
    labels: Tensor | None = None
    """`[N]`, the classes that are defended. The first screen sets them if nothing has."""
    largest = stretch = 1.0
    """The radius that reaches every image, and the factor from the threat's radius to a goal."""
    first_goal: ClassVar[float | None] = 0.2
    """The share of `largest` at which a search first screens. None if that suits every goal."""
    pair_images = 2
    """The memory that the bound needs for a pair, in images."""

    def __init__(self, charts: Charts, encoder: Encoder, x: Tensor) -> None:
        self.charts, self.encoder, self.pixels = charts, encoder, encoder(x).flatten(1)
        self.prepare(x)
        # Covers the rounding of the radius, of x + δ, and of the encoder.
        self.slack = 4 * UNIT_ROUNDOFF * self.largest * self.stretch + 2 * encoder.rounding

    @abstractmethod
    def prepare(self, x: Tensor) -> None:
        """Set those of the attributes above that depend on the images."""

    @abstractmethod
    def screen(self, rows: slice, goal: Tensor, search: bool) -> tuple[Screen, Tensor]:
        """For some of the images, a value `[N, G]` that reaches `goal [N]` where a chart loses."""

    @abstractmethod
    def holds(self, pairs: Pairs, goal: Tensor, search: bool) -> Tensor:
        """Whether each pair is proved safe within its `goal [P]`."""

    def largest_radius(self, pairs: Pairs, quick: Tensor, goal: Tensor) -> Tensor:
        """The largest radius `[P]` below `goal` that can be proved, given the screen's values."""
        proved = torch.zeros_like(goal)
        for _ in range(11):
            middle = (proved + goal) / 2
            is_safe = self.holds(pairs, middle, True)
            proved, goal = middle.where(is_safe, proved), goal.where(is_safe, middle)
        return proved

    def certify(self, radius: float) -> Tensor:
        return self._lower(min(radius * self.stretch, self.largest) + self.slack, False) > 0

    def radius(self) -> Tensor:
        return ((self._lower(self.largest, True) - 2 * self.slack) / self.stretch).clamp(min=0)

    def screen_at(self, rows: slice, centre: Tensor, reach: Tensor) -> Screen:
        """The screen for a threat that stays within the L2 distance `reach [N]` of `centre`."""
        charts, centred = self.charts, centre - self.charts.mean
        tolerance = charts.rounding_margin(reach + centred.norm(dim=1))
        labels = None if self.labels is None else self.labels[rows]
        return Screen(charts, charts.to_basis(centred), tolerance, labels)

    def _lower(self, start: float, search: bool) -> Tensor:
        """Where the radius `start` cannot be proved, lower it: to what can be, or else to 0."""
        goal = torch.full_like(self.pixels[:, 0], start)
        own, quick = self._screen(goal * (self.first_goal or 1) if search else goal, search)
        is_settled = torch.zeros_like(quick, dtype=torch.bool)
        for turn, count in enumerate(_RIVALS_IN_TURN):
            if turn and search and self.first_goal:
                own, quick = self._screen(goal, search)
            quick.masked_fill_(is_settled, torch.inf)
            # Written so that NaN counts as open.
            is_open = ~(quick >= goal[:, None]) & (goal > 0)[:, None]
            if count is not None and count < quick.shape[1]:
                is_open &= quick <= quick.topk(count, largest=False).values[:, -1:]
            is_settled |= is_open
            left = is_open.nonzero()
            # A search starts from the whole cube, which is not worth a try.
            if len(left) and (turn or not search):
                holds = [self.holds(pairs, goal[i], search) for i, pairs in self._groups(own, left)]
                left = left[~torch.cat(holds)]
            if not search:
                goal = goal.index_fill(0, left[:, 0], 0)
                continue
            for images, pairs in self._groups(own, left):
                proved = self.largest_radius(pairs, quick[images, pairs.rival], goal[images])
                goal = goal.scatter_reduce(0, images, proved.nan_to_num(0), "amin")
        return goal

    def _screen(self, goal: Tensor, search: bool) -> tuple[Tensor, Tensor]:
        """Each image's best own charts `[N, T]`, and the values of `screen`."""
        size, parts = 16 * max(1, _SCREEN_ELEMENTS // (16 * self.charts.offsets.numel())), []
        for start in range(0, len(goal), size):
            screen, quick = self.screen(rows := slice(start, start + size), goal[rows], search)
            parts.append((screen.labels, screen.own, quick))
        self.labels, own, quick = map(torch.cat, zip(*parts, strict=True))
        return own, quick

    def _groups(self, own: Tensor, open_pairs: Tensor) -> Iterator[tuple[Tensor, Pairs]]:
        """`open_pairs [P, 2]` of image and rival, in groups that bound the memory."""
        size = max(16, _PAIR_ELEMENTS // (self.pair_images * self.pixels.shape[1]))
        for start in range(0, len(open_pairs), size):
            images, rivals = open_pairs[start : start + size].unbind(1)
            yield images, Pairs(self.charts, self.pixels[images], own[images], rivals)
