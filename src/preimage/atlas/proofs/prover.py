"""Proofs for whole images: screen every rival, then settle the rest, the most dangerous first."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from preimage.atlas.chart_rows import is_wide
from preimage.atlas.charts import UNIT_ROUNDOFF, Charts
from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.proofs import l2, linf
from preimage.atlas.proofs.pairs import Pairs
from preimage.atlas.proofs.quick_bounds import Screen

# One lost pair settles an image, or lowers its goal, so the worst rivals go first.
_WAVES = (1, 6, None)
_FIRST_BOX = 0.2
# A search reaches the largest radius that holds, where the crudest bound clears few rivals.
_REFINED_RIVALS, _REFINED_IN_A_SEARCH = 32, 256
_SCREEN_ELEMENTS = 1_000_000
_PAIR_ELEMENTS = 2_000_000


@dataclass(frozen=True)
class _Screened:
    own: Tensor
    """`[N, T]`, each image's best own charts."""
    safety: Tensor
    """`[N, G]`, against each chart: in L2 the radius that is proved, in L∞ the box's ratio."""


class Prover:
    """Proves that the predictions for `pixels [N, n]` hold around them."""

    def __init__(self, charts: Charts, curve: ToneCurve, norm: str, pixels: Tensor) -> None:
        self.charts, self.curve, self.norm = charts, curve, norm
        # An L2 proof lives behind the curve, where the threat is larger by the curve's slope.
        self.pixels = curve(pixels) if norm == "l2" else pixels
        self.stretch = curve.slope if norm == "l2" else 1.0
        self.largest = math.sqrt(pixels.shape[1]) if norm == "l2" else 1.0
        # Covers the rounding of the radius, of x + δ, and of the curve.
        self.slack = 4 * UNIT_ROUNDOFF * self.largest * self.stretch
        self.labels: Tensor | None = None
        """Unless set, those at the threat's centre: a proof shows that the image shares them."""

    def certify(self, radius: float) -> Tensor:
        goal = min(radius * self.stretch, self.largest) + self.slack
        return self._lower(torch.full_like(self.pixels[:, 0], goal), search=False) > 0

    def radius(self) -> Tensor:
        proved = self._lower(torch.full_like(self.pixels[:, 0], self.largest), search=True)
        return ((proved - 2 * self.slack) / self.stretch).clamp(min=0)

    def _lower(self, goal: Tensor, search: bool) -> Tensor:
        """Where `goal [N]` cannot be proved, lower it: to what can be if `search`, else to 0."""
        # A box's centre moves with its size, so a search in L∞ screens anew for each wave.
        is_moving = search and self.norm == "linf"
        if is_moving:
            scores = self.charts.scores(self.charts.coordinates(self.curve(self.pixels)))
            self.labels = scores.argmin(1) // self.charts.per_class
        screened = self._screen(goal * _FIRST_BOX if is_moving else goal, search)
        is_settled = torch.zeros_like(screened.safety, dtype=torch.bool)
        for count in _WAVES:
            needed = goal if self.norm == "l2" else (goal > 0).to(goal)
            if is_moving and count == _WAVES[0]:
                needed = needed * torch.inf
            elif is_moving:
                screened = self._screen(goal, search)
            safety = screened.safety.masked_fill(is_settled, torch.inf)
            # Written so that NaN counts as open.
            is_open = ~(safety >= needed[:, None])
            if count is not None and count < safety.shape[1]:
                is_open &= safety <= safety.topk(count, largest=False).values[:, -1:]
            goal = self._wave(screened, is_open, goal, search)
            is_settled |= is_open
        return goal

    def _screen(self, goal: Tensor, search: bool) -> _Screened:
        charts, centre, reach, widths = self.charts, self.pixels, goal, None
        if self.norm == "linf":
            centre, widths = self.curve.box(self.pixels, goal[:, None])
            reach = torch.linalg.vector_norm(widths, dim=1)
        reach = reach + torch.linalg.vector_norm(centre - charts.mean, dim=1)
        points, tolerance = charts.coordinates(centre), charts.rounding_margin(reach)
        size, own, safety = max(16, _SCREEN_ELEMENTS // charts.offsets.numel()), [], []
        for rows in (slice(start, start + size) for start in range(0, len(points), size)):
            labels = None if self.labels is None else self.labels[rows]
            screen = Screen(charts, points[rows], tolerance[rows], labels)
            own.append(screen.own)
            refined = _REFINED_IN_A_SEARCH if search else _REFINED_RIVALS
            safety.append(
                screen.radii(refined) if widths is None else screen.box_ratios(widths[rows])
            )
        return _Screened(torch.cat(own), torch.cat(safety))

    def _wave(self, screened: _Screened, is_open: Tensor, goal: Tensor, search: bool) -> Tensor:
        """Lower `goal` to what the open pairs allow."""
        open_pairs = is_open.nonzero()
        # An L2 search starts from the whole cube, which nothing proves.
        if len(open_pairs) and not (search and self.norm == "l2" and goal.min() == self.largest):
            groups = self._groups(screened, open_pairs)
            holds = [self._holds(pairs, goal[images], search) for images, pairs in groups]
            open_pairs = open_pairs[~torch.cat(holds)]
        if not search:
            return goal.index_fill(0, open_pairs[:, 0], 0)
        for images, pairs in self._groups(screened, open_pairs):
            if self.norm == "linf":
                proved = linf.bisect(pairs, self.curve, goal[images])
            else:
                quick = screened.safety[images, pairs.rival]
                proved = torch.maximum(l2.largest_radius(pairs, quick, goal[images]), quick)
            goal = goal.scatter_reduce(0, images, proved.nan_to_num(0), "amin")
        return goal

    def _holds(self, pairs: Pairs, goal: Tensor, search: bool) -> Tensor:
        if self.norm == "linf":
            return linf.holds(pairs, self.curve, goal)
        return l2.holds(pairs, goal, thorough=not search)

    def _groups(self, screened: _Screened, open_pairs: Tensor) -> Iterator[tuple[Tensor, Pairs]]:
        """`open_pairs [P, 2]` of image and rival, in groups that bound the memory."""
        # The L∞ bound looks at each of a rival's directions in pixels.
        images_a_pair = 2 + (self.charts.rank if self.norm == "linf" else 0)
        copied = 0 if is_wide(self.charts) else self.charts.rows[0].numel()
        size = max(16, _PAIR_ELEMENTS // (copied + images_a_pair * self.pixels.shape[1]))
        for start in range(0, len(open_pairs), size):
            images, rivals = open_pairs[start : start + size].unbind(1)
            yield images, Pairs(self.charts, self.pixels[images], screened.own[images], rivals)
