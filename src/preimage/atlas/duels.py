"""Duels between a rival chart and an image's own charts, and the search for the worst change.

Sizes: B images, M rivals of each, T own charts of each, n pixels, D basis vectors, rank r.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from preimage.atlas.charts import Charts


def _gather(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.flatten()).unflatten(0, index.shape)


class _ApplyRows(torch.autograd.Function):
    """`points [P, L, D] @ gathered.mT`, for `gathered [P, T (r + 1), D]` = `table[index [P, T]]`.

    Autograd would build an outer product for each point, then scatter them. Summing the points
    chart by chart gives the table's gradient ten times as fast.
    """

    @staticmethod
    def forward(ctx: Any, points: Tensor, table: Tensor, index: Tensor, gathered: Tensor) -> Tensor:
        ctx.save_for_backward(points, index, gathered)
        ctx.table_shape = table.shape
        return points @ gathered.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        points, index, gathered = ctx.saved_tensors
        charts, rows, _ = ctx.table_shape
        chart, order = index.repeat_interleave(points.shape[1], 0).flatten().sort(stable=True)
        starts = torch.searchsorted(chart, torch.arange(charts, device=chart.device))
        each_row = torch.arange(rows, device=chart.device)[:, None]
        for_table = functional.embedding_bag(
            (order // index.shape[1]).repeat(rows),
            points.flatten(0, 1),
            (starts + each_row * len(order)).flatten(),
            per_sample_weights=grad.reshape(-1, rows)[order].T.flatten(),
            mode="sum",
        )
        for_points = grad @ gathered if ctx.needs_input_grad[0] else None
        return for_points, for_table.unflatten(0, (rows, charts)).transpose(0, 1), None, None


def _score(projected: Tensor) -> Tensor:
    return projected[..., -1] - projected[..., :-1].square().sum(-1)


def _half_slope(projected: Tensor) -> Tensor:
    """Half the derivative of `_score`."""
    return functional.pad(-projected[..., :-1], (0, 1), value=0.5)


@dataclass(frozen=True)
class Standing:
    """The duels at one point each."""

    rival: Tensor
    """`[B, M, r + 1]`, the rival's rows applied to the point."""
    own: Tensor
    """`[B, M, T, r + 1]`."""

    @property
    def own_scores(self) -> Tensor:
        return _score(self.own)

    @property
    def margins(self) -> Tensor:
        """`[B, M, T]`: Δ, the rival's loss less each own chart's."""
        return _score(self.rival)[..., None] - self.own_scores


class Duels:
    def __init__(self, charts: Charts, own: Tensor, rivals: Tensor) -> None:
        """`own [B, T]` and `rivals [B, M]` index the charts."""
        self.charts, self.own, self.rivals = charts, own, rivals
        self.own_rows = _gather(charts.rows.detach(), own).flatten(1, 2)
        self.own_offsets = _gather(charts.offsets, own)[:, None]
        self.rival_rows = _gather(charts.rows.detach(), rivals)
        self.rival_offsets = _gather(charts.offsets, rivals)

    def at(self, points: Tensor) -> Standing:
        """Each duel at its own point, `[B, M, D]`."""
        (standing,) = self.at_each(points[:, :, None])
        return standing

    def at_each(self, points: Tensor) -> list[Standing]:
        """Each duel at L points, `[B, M, L, D]`."""
        apply: Callable[..., Tensor] = _ApplyRows.apply
        table, leading = self.charts.rows, points.shape[:3]
        rival = apply(
            points.flatten(0, 1), table, self.rivals.reshape(-1, 1), self.rival_rows.flatten(0, 1)
        )
        own = apply(points.flatten(1, 2), table, self.own, self.own_rows)
        rival = rival.view(*leading, -1) + self.rival_offsets[:, :, None]
        own = own.view(*leading, self.own.shape[1], -1) + self.own_offsets[:, None]
        return [Standing(*pair) for pair in zip(rival.unbind(2), own.unbind(2), strict=True)]

    def half_gradient(self, standing: Standing, shares: Tensor) -> Tensor:
        """`[B, M, n]`: half the gradient in pixels of the margins, mixed by `shares [B, M, T]`."""
        rival = (_half_slope(standing.rival)[:, :, None] @ self.rival_rows)[:, :, 0]
        own = (shares[..., None] * _half_slope(standing.own)).flatten(2) @ self.own_rows
        return self.charts.to_pixels(rival - own)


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
