"""The patch proof: a patch in one place is a box, which three ever tighter bounds try in turn."""

import torch
from torch import Tensor

from preimage.atlas.pair_margins import first_shares
from preimage.atlas.proofs.linf import holds_in_box
from preimage.atlas.proofs.prover import Pairs
from preimage.atlas.proofs.sparse import SparseProver
from preimage.threats import Patch

_GROUP_ELEMENTS = 1_000_000


class PatchProver(SparseProver):
    power = 2

    def prepare(self, x: Tensor) -> None:
        super().prepare(x)
        self.largest, self.pair_images = max(x.shape[2:]), 8

    def holds(self, pairs: Pairs, goal: Tensor, search: bool) -> Tensor:
        proved, sides = torch.zeros_like(goal, dtype=torch.bool), goal.floor()
        for side in sides.unique().tolist():
            rows = (sides == side).nonzero()[:, 0]
            proved[rows] = self._holds(pairs[rows], Patch(side))
        return proved

    def _holds(self, pairs: Pairs, patch: Patch) -> Tensor:
        charts, pair_margins = pairs.charts, pairs.pair_margins(1)
        origin, width = pairs.pixels - charts.mean, self.channels * int(patch.radius) ** 2
        projections = pair_margins.at(charts.to_basis(origin)[:, None])
        gradient = pair_margins.half_gradient(projections, first_shares(projections.margins))[:, 0]
        tolerance = charts.rounding_margin(origin.norm(dim=1) + width**0.5)
        margin = projections.margins[:, 0, 0] - tolerance
        losses, places = self._quick_losses(pairs, gradient, patch).sort(1, descending=True)
        # Every pair's worst place goes first, since one lost place settles the pair.
        ranks, rows = (~(losses < margin[:, None])).T.nonzero().T
        places, proved = places[rows, ranks], torch.ones_like(margin, dtype=torch.bool)
        size = len(pairs)
        while len(rows):
            size = min(
                size, 1 + _GROUP_ELEMENTS // (origin.shape[1] + width * (width + charts.rank))
            )
            part, masks = rows[:size], patch.mask(places[:size], self.shape)
            masks = masks.expand(-1, *self.shape).flatten(1)
            is_open = ~(_window_losses(pairs[part], gradient[part], masks) < margin[part])
            if len(part := part[is_open]):
                widths = 0.5 * masks[is_open].to(origin)
                centres = widths.where(widths > 0, pairs.pixels[part])
                proved[part[~holds_in_box(pairs[part], centres, widths)]] = False
            rows, places = (column[size:][proved[rows[size:]]] for column in (rows, places))
            size *= 4
        return proved

    def _quick_losses(self, pairs: Pairs, gradient: Tensor, patch: Patch) -> Tensor:
        """`[P, places]`: at least the most that Δ falls by, for a patch at each place."""
        charts, pixels = pairs.charts, pairs.pixels

        def sums(values: Tensor) -> Tensor:
            return patch.sums(self.by_pixel(values).view(-1, 1, *self.shape[1:]))

        def fall(weight: Tensor | float) -> Tensor:
            down, up = (end * (weight * end - 2 * gradient) for end in (-pixels, 1 - pixels))
            return sums(torch.maximum(down, up))

        lengths = torch.maximum(pixels, 1 - pixels) * charts.column_lengths[pairs.rival]
        return fall(charts.curvature[pairs.rival, None]).minimum(fall(0) + sums(lengths).square())


def _window_losses(pairs: Pairs, gradient: Tensor, masks: Tensor) -> Tensor:
    """`[P]`: the same for the `masks [P, n]`, from the quadratic's own coefficients there."""
    free = masks.nonzero()[:, 1].view(len(masks), -1)
    rival, own = (
        pairs.charts.pixel_columns[chart[:, None] * masks.shape[1] + free].double()
        for chart in (pairs.rival, pairs.own[:, 0])
    )
    bend, slopes = (rival @ rival.mT).baddbmm_(own, own.mT, alpha=-1), gradient.gather(1, free)
    centre = 0.5 - pairs.pixels.gather(1, free).double()
    pull = (bend @ centre[..., None])[..., 0]
    linear = centre * (pull - 2 * slopes) + (pull - slopes).abs()
    bend.diagonal(0, 1, 2).clamp_(min=0)
    return linear.sum(1) + bend.abs_().sum((1, 2)) / 4
