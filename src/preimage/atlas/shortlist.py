"""Ruling out most charts by a cheap lower bound on their loss. docs/proofs.md derives it."""

import torch
from torch import Tensor

from preimage.atlas.charts import Charts
from preimage.runtime.kernels import linear

_TAIL_SHARE = 0.6
_HEAD_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8)
# A chart that survives the bound costs about this many charts of the exhaustive search.
_SURVIVOR_COST = 8
_FIRST_GUESSES = 3
_CACHED_ELEMENTS = 1_500_000


class Shortlist:
    """Bounds each loss from the first `head` coordinates, and the length of the rest."""

    def __init__(self, charts: Charts, head: int) -> None:
        self.charts, self.head = charts, head
        directions, like = charts.directions.cpu().double(), charts.centres
        in_tail = directions[..., head:] @ directions[..., head:].mT
        weight = _TAIL_SHARE * (1 - torch.linalg.eigvalsh(in_tail)[:, -1])
        identity = torch.eye(charts.rank).to(in_tail)
        factor = torch.linalg.cholesky(identity - in_tail / (1 - weight)[:, None, None])
        stretched = torch.linalg.solve_triangular(factor, directions[..., :head], upper=False)
        self.in_head = Charts(charts.classes, charts.mean, None, like[:, :head], stretched.to(like))
        weight, centres = weight[:, None].to(like), like[:, head:]
        self.tail_rows = torch.cat([-2 * weight * centres, weight - 1], 1)
        self.tail_offsets = (weight * centres.square()).sum(1)
        self.rounding_gain = 2 + float(stretched.square().sum(2).max())

    @classmethod
    def suited_to(cls, charts: Charts, points: Tensor) -> "Shortlist | None":
        """The one that saves the most work on `points [N, D]`, if any saves enough."""
        least, best = 0.7, None
        runner_up = charts.scores(points).topk(2, largest=False).values[:, 1:]
        for share in _HEAD_SHARES:
            if share < least:
                shortlist = cls(charts, max(1, int(share * points.shape[1])))
                survivors = float((shortlist.bounds(points) <= runner_up).float().mean())
                if (cost := share + _SURVIVOR_COST * survivors) < least:
                    least, best = cost, shortlist
        return best

    def bounds(self, points: Tensor) -> Tensor:
        """`[N, G]`, each at most what `Charts.scores` gives."""
        head, tail = points[:, : self.head].contiguous(), points[:, self.head :]
        tail = torch.cat([tail, tail.square().sum(1, keepdim=True)], 1)
        bounds = linear(tail, self.tail_rows, self.tail_offsets)
        size = max(32, _CACHED_ELEMENTS // self.charts.offsets.numel())
        for part, coordinates in zip(bounds.split(size), head.split(size), strict=True):
            part += self.in_head.scores(coordinates)
        return bounds

    def class_scores(self, points: Tensor, places: int, tolerance: Tensor) -> Tensor | None:
        """`[N, classes]`: the least chart score of the best `places` classes, and of some others.

        The rest get ∞. `tolerance [N]` covers rounding. None if too few charts were ruled out.
        """
        charts, bounds = self.charts, self.bounds(points)
        scores = torch.full_like(bounds, torch.inf)
        # Any class's best chart so far is a score to beat.
        by_class, best = bounds.unflatten(1, (charts.classes, -1)).min(2)
        likely = by_class.topk(min(charts.classes, places + _FIRST_GUESSES), largest=False).indices
        guesses = likely * charts.per_class + best.gather(1, likely)
        images = torch.arange(len(points), device=points.device).repeat_interleave(guesses.shape[1])
        known = _pair_scores(charts, points, images, guesses.flatten()).view_as(guesses)
        to_beat = known.kthvalue(places, 1).values + self.rounding_gain * tolerance
        scores.scatter_(1, guesses, known)
        images, left = (bounds.scatter_(1, guesses, torch.inf) <= to_beat[:, None]).nonzero().T
        if _SURVIVOR_COST * len(left) > bounds.numel():
            return None
        scores[images, left] = _pair_scores(charts, points, images, left)
        return scores.unflatten(1, (charts.classes, -1)).amin(2)


def _pair_scores(charts: Charts, points: Tensor, images: Tensor, chosen: Tensor) -> Tensor:
    """The score `[P]` of each `chosen` chart at its image's point.

    A chart's pairs go into blocks of one size, so that they share a matrix product.
    """
    if not len(chosen):
        return points.new_empty(0)
    chosen, order = chosen.sort()
    counts = chosen.bincount(minlength=len(charts.centres))
    size = min(32, -(-len(chosen) // int(counts.count_nonzero())))
    blocks = (counts + size - 1) // size
    shifts = size * (blocks.cumsum(0) - blocks) - (counts.cumsum(0) - counts)
    slots = torch.arange(len(chosen), device=chosen.device) + shifts[chosen]
    owners = torch.repeat_interleave(blocks)
    members = images.new_zeros(len(owners) * size).index_copy_(0, slots, images[order])
    step, parts = max(1, _CACHED_ELEMENTS // (4 * (size + charts.rank) * points.shape[1])), []
    for own, rows in zip(owners.split(step), members.split(step * size), strict=True):
        block = points.index_select(0, rows).unflatten(0, (-1, size))
        weights = charts.rows.index_select(0, own)
        projected = torch.baddbmm(charts.offsets[own, :, None], weights, block.mT)
        parts.append(projected[:, -1] - projected[:, :-1].square().sum(1))
    return points.new_empty(len(order)).index_copy_(0, order, torch.cat(parts).flatten()[slots])
