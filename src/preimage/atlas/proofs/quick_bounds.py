"""The quick bounds, which clear most rivals of every image at once."""

from collections.abc import Iterator

import torch
from torch import Tensor

from preimage.atlas.charts import Charts

_OWN_CHARTS = 4
_BOX_ELEMENTS = 200_000
_TINY = 1e-12


class Screen:
    """Every chart against the best own chart, at `points [N, D]`.

    A chart must lose by over `tolerance [N]`. `labels` default to the predictions at the points.
    """

    def __init__(
        self, charts: Charts, points: Tensor, tolerance: Tensor, labels: Tensor | None = None
    ) -> None:
        self.charts, self.tolerance = charts, tolerance[:, None]
        self.each = torch.arange(len(points), device=points.device)
        projected = charts.project(points)
        self.along, self.squares = projected[:, :-1], projected[:, :-1].square()
        scores = projected[:, -1] - self.squares.sum(1)
        self.labels = scores.argmin(1) // charts.per_class if labels is None else labels
        by_class = scores.unflatten(1, (charts.classes, -1))[self.each, self.labels]
        best = by_class.topk(min(_OWN_CHARTS, charts.per_class), largest=False)
        self.own = best.indices + self.labels[:, None] * charts.per_class
        """`[N, T]`, the best own charts."""
        self.gaps = (scores - best.values[:, :1] - self.tolerance).clamp_(min=0)
        first = self.own[:, 0]
        self.closest = charts.centres[first] + charts.combine(
            first, self.along[self.each, :, first]
        )
        """`[N, D]`, the closest image on the first of them."""

    def _rivals_only(self, values: Tensor) -> Tensor:
        values.unflatten(1, (self.charts.classes, -1))[self.each, self.labels] = torch.inf
        return values

    def radii(self, refined: int) -> Tensor:
        """`[N, G]`: the L2 radius within which each chart is proved to lose.

        The `refined` nearest rivals get the tighter of two bounds.
        """
        charts, along, gaps = self.charts, self.along, self.gaps
        # With u the closest image, v = u − μ − Wᵀp, whose length needs only W(u − μ).
        to_closest = charts.project(self.closest)
        overlap = self.squares.mul_(charts.sigma_squared.T).addcmul_(
            along, to_closest[:, :-1], value=-2
        )
        slopes = self.closest.square().sum(1, keepdim=True) + to_closest[:, -1] + overlap.sum(1)
        # Cancellation leaves ‖v‖² as uncertain as a loss is.
        slopes = slopes.clamp_(min=0) + self.tolerance
        divisor = slopes.sqrt() + (slopes + charts.curvature * gaps).sqrt()
        radii = self._rivals_only(gaps / divisor.clamp_(min=_TINY))
        if not charts.rank:
            return radii
        count = min(refined, len(charts.centres) - charts.per_class)
        coarse, near = radii.topk(count, largest=False, sorted=False)
        by_row = near[:, None].expand(-1, charts.rank, -1)
        sigma_squared = charts.sigma_squared[near].mT.contiguous()
        projected = to_closest[:, :-1].gather(2, by_row) - sigma_squared * along.gather(2, by_row)
        fine = _dual_radius(
            gaps.gather(1, near), slopes.gather(1, near), projected.square_(), sigma_squared
        )
        return radii.scatter_(1, near, torch.maximum(coarse, fine))

    def box_ratios(self, widths: Tensor) -> Tensor:
        """`[N, G]`: each chart's gap, over the most that it can gain in the box of half-`widths`
        `[N, n]`. A chart with a ratio above 1 is proved to lose.
        """
        charts = self.charts
        gains = torch.cat([slopes.abs_().mul_(widths).sum(2) for slopes in self._slopes()])
        most = 2 * gains.T + charts.curvature * widths.square().sum(1, keepdim=True)
        return self._rivals_only(self.gaps / most.clamp(min=_TINY))

    def budgets(self, pixels: Tensor, channels: int, is_whole: bool) -> Tensor:
        """`[N, G]`: each chart is proved to lose while fewer pixels than this change, each in that
        many `channels`; or, unless `is_whole`, within this L1 distance of `pixels [N, n]`.
        """
        charts, rates = self.charts, []
        for slopes in self._slopes():
            # A value moves to 1 where that helps the rival, and otherwise to 0.
            gains = (
                slopes.clamp(min=0).addcmul_(slopes, pixels, value=-1)
                if is_whole
                else slopes.abs_()
            )
            rates.append(by_pixel(gains, channels).amax(2))
        rate = 2 * torch.cat(rates).T
        by_curvature = self.gaps / (rate + channels * charts.curvature).clamp(min=_TINY)
        longest = by_pixel(charts.column_lengths, channels).amax(1)
        divisor = rate + (rate.square() + 4 * longest.square() * self.gaps).sqrt()
        return self._rivals_only(by_curvature.maximum(2 * self.gaps / divisor.clamp(min=_TINY)))

    def _slopes(self) -> Iterator[Tensor]:
        """−v in pixels, `[G, N, n]`, for a few charts at a time."""
        charts, closest = self.charts, self.charts.to_pixels(self.closest)
        along = self.along.permute(2, 0, 1).contiguous()
        size = max(1, _BOX_ELEMENTS // closest.numel())
        parts = (charts.pixel_centres, charts.pixel_directions, along)
        for centres, directions, weights in zip(*(part.split(size) for part in parts), strict=True):
            slopes = centres[:, None] - closest
            if charts.rank:
                slopes.baddbmm_(weights, directions)
            yield slopes


def by_pixel(values: Tensor, channels: int) -> Tensor:
    """`[..., n]`, summed over each pixel's channels."""
    return values.unflatten(-1, (channels, -1)).sum(-2) if channels > 1 else values


def _dual_radius(gaps: Tensor, slopes: Tensor, projected: Tensor, sigma_squared: Tensor) -> Tensor:
    """The Lagrangian bound, from Δ₀ and ‖v‖² `[N, M]`, and (w·v)² and σ² `[N, r, M]`."""
    floor = sigma_squared.amax(1) + 0.02
    divisor = gaps.clamp(min=1e-6)
    multiplier = torch.maximum(2 * slopes / divisor, floor)
    for _ in range(2):
        room = multiplier[:, None] - sigma_squared
        terms = projected / room
        total = 2 * (slopes + terms.sum(1)) + multiplier * (terms / room).sum(1)
        multiplier = torch.maximum((multiplier * total / divisor).sqrt(), floor)
    inner = slopes + (projected / (multiplier[:, None] - sigma_squared)).sum(1)
    return ((gaps - inner / multiplier) / multiplier).clamp_(min=0).sqrt_()
