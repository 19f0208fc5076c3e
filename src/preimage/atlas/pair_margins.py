"""The margins of a rival chart over an image's own charts, and the search for the worst change.

Sizes: B images, M rivals of each, T own charts of each, n pixels, D basis vectors, rank r.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from preimage.atlas.chart_rows import chosen_rows, gather
from preimage.atlas.charts import Charts


def score(projected: Tensor) -> Tensor:
    return projected[..., -1] - projected[..., :-1].square().sum(-1)


def _half_slope(projected: Tensor) -> Tensor:
    """Half the derivative of `score`."""
    return functional.pad(-projected[..., :-1], (0, 1), value=0.5)


@dataclass(frozen=True)
class Projections:
    """The pairs' rows, applied at one point each."""

    rival: Tensor
    """`[B, M, r + 1]`, the rival's rows applied to the point."""
    own: Tensor
    """`[B, M, T, r + 1]`."""

    @property
    def margins(self) -> Tensor:
        """`[B, M, T]`: Δ, the rival's loss less each own chart's."""
        return score(self.rival)[..., None] - score(self.own)


class PairMargins:
    def __init__(
        self, charts: Charts, own: Tensor, rivals: Tensor, is_training: bool = False
    ) -> None:
        """`own [B, T]` and `rivals [B, M]` index the charts."""
        self.charts, self.own, self.rivals = charts, own, rivals
        is_single = rivals.shape[1] == 1 and not is_training
        self.own_rows = chosen_rows(charts, own, is_single)
        self.own_offsets = gather(charts.offsets, own)[:, None]
        self.rival_rows = chosen_rows(charts, rivals.reshape(-1, 1), is_single)
        self.rival_offsets = gather(charts.offsets, rivals)

    def at(self, points: Tensor) -> Projections:
        """Each pair at its own point, `[B, M, D]`."""
        return self.at_each(points[:, :, None])[0]

    def at_each(self, points: Tensor) -> list[Projections]:
        """Each pair at L points, `[B, M, L, D]`."""
        leading = points.shape[:3]
        rival = self.rival_rows.apply(points.flatten(0, 1))
        own = self.own_rows.apply(points.flatten(1, 2))
        rival = rival.reshape(*leading, -1) + self.rival_offsets[:, :, None]
        own = own.reshape(*leading, self.own.shape[1], -1) + self.own_offsets[:, None]
        return [Projections(*pair) for pair in zip(rival.unbind(2), own.unbind(2), strict=True)]

    def half_gradient(self, projections: Projections, shares: Tensor) -> Tensor:
        """`[B, M, n]`: half the gradient in pixels of the margins, mixed by `shares [B, M, T]`."""
        rival = self.rival_rows.combine(_half_slope(projections.rival).flatten(0, 1)[:, None])
        own = self.own_rows.combine((shares[..., None] * _half_slope(projections.own)).flatten(2))
        return self.charts.to_pixels(rival.view_as(own) - own)


def first_shares(margins: Tensor) -> Tensor:
    """All weight on the first own chart."""
    return torch.zeros_like(margins).index_fill_(-1, margins.new_zeros(1, dtype=torch.long), 1)


def shift_shares(shares: Tensor, margins: Tensor, amount: float) -> Tensor:
    """Move up to `amount` of the weight from the own chart that fares worst to the best."""
    worst = margins.masked_fill(shares <= 0, torch.inf).argmin(-1, keepdim=True)
    moved = shares.gather(-1, worst).clamp(max=amount)
    shares = shares.scatter_add(-1, worst, -moved)
    return shares.scatter_add_(-1, margins.argmax(-1, keepdim=True), moved)


def into_ball(
    direction: Tensor, low: Tensor, high: Tensor, radius: Tensor | float, rounds: int
) -> tuple[Tensor, Tensor]:
    """Scale `direction [..., n]` so that, clipped to `[low, high]`, its length nears `radius`.

    Returns the clipped vector and the scale `[..., 1]`.
    """
    length = torch.linalg.vector_norm(direction, dim=-1, keepdim=True).clamp(min=1e-12)
    scale = radius / length
    clipped = (direction * scale).clamp_(low, high)
    for _ in range(rounds):
        length = torch.linalg.vector_norm(clipped, dim=-1, keepdim=True).clamp(min=1e-12)
        scale = scale * (radius / length).clamp(max=8)
        torch.mul(direction, scale, out=clipped).clamp_(low, high)
    return clipped, scale
