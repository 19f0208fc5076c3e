"""Applying, to each of P groups of points, the rows of T charts that were chosen for it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from preimage.atlas.charts import Charts
from preimage.runtime.kernels import linear

_MOST_WIDE_CHARTS, _LEAST_WIDE_ELEMENTS = 64, 16_000


def gather(table: Tensor, index: Tensor) -> Tensor:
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


class GatheredRows:
    """Copies the charts' rows for each group, and multiplies them in one batch."""

    def __init__(self, charts: Charts, index: Tensor) -> None:
        self.table, self.index = charts.rows, index
        self.gathered = gather(charts.rows.detach(), index).flatten(1, 2)

    def apply(self, points: Tensor) -> Tensor:
        """`[P, L, D] -> [P, L, T (r + 1)]`."""
        return _ApplyRows.apply(points, self.table, self.index, self.gathered)

    def combine(self, weights: Tensor) -> Tensor:
        """The transpose of `apply`."""
        return weights @ self.gathered


class IndexedRows:
    """The same without a graph, for one point a group. It reads the rows where they lie."""

    def __init__(self, charts: Charts, index: Tensor) -> None:
        self.charts, self.shape = charts, index.shape
        _, rows, dimensions = charts.rows.shape
        self.rows, self.columns = (
            index.int().view(-1, 1) * size + torch.arange(size, device=index.device).int()
            for size in (rows, dimensions)
        )

    def apply(self, points: Tensor) -> Tensor:
        weights = points.expand(*self.shape, -1).flatten(0, 1)
        sums = _weighted_sums(self.charts.columns, self.columns, weights)
        return sums.view(len(points), 1, self.shape[1] * sums.shape[1])

    def combine(self, weights: Tensor) -> Tensor:
        index = self.rows.view(self.shape[0], weights.shape[2])
        return _weighted_sums(self.charts.rows.flatten(0, 1), index, weights[:, 0])[:, None]


def _weighted_sums(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(index, table, per_sample_weights=weights, mode="sum")


class GroupedRows:
    """The same, with one product for each chart: a few wide charts are too costly to copy."""

    def __init__(self, charts: Charts, index: Tensor) -> None:
        self.tables, self.shape = charts.rows.unbind(), index.shape
        self.order = index.flatten().argsort(stable=True)
        self.counts = index.flatten().bincount(minlength=len(self.tables)).tolist()

    def _by_chart(self, values: Tensor, tables: list[Tensor]) -> Tensor:
        """`[P T, L, in]`, sorted by chart, to `[P, T, L, out]`."""
        parts = zip(values.split(self.counts), tables, strict=True)
        products = torch.cat([linear(part.flatten(0, 1), table) for part, table in parts])
        return gather(
            products.unflatten(0, values.shape[:2]), self.order.argsort().view(self.shape)
        )

    def apply(self, points: Tensor) -> Tensor:
        values = points.index_select(0, self.order // self.shape[1])
        return self._by_chart(values, list(self.tables)).transpose(1, 2).flatten(2)

    def combine(self, weights: Tensor) -> Tensor:
        values = weights.unflatten(2, (self.shape[1], -1)).transpose(1, 2).flatten(0, 1)
        return self._by_chart(values[self.order], [table.T for table in self.tables]).sum(1)


def is_wide(charts: Charts) -> bool:
    return len(charts.rows) <= _MOST_WIDE_CHARTS and charts.rows[0].numel() >= _LEAST_WIDE_ELEMENTS


def chosen_rows(
    charts: Charts, index: Tensor, is_single: bool
) -> GatheredRows | IndexedRows | GroupedRows:
    """For the charts `index [P, T]`. `is_single` promises one point a group, and no graph."""
    if is_wide(charts):
        return GroupedRows(charts, index)
    return (IndexedRows if is_single and charts.rank else GatheredRows)(charts, index)
