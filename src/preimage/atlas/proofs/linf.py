"""The L∞ bound: a semidefinite dual over the threat's box. docs/proofs.md derives it."""

import torch
from torch import Tensor

from preimage.atlas.pair_margins import Projections, first_shares, shift_shares
from preimage.atlas.proofs.prover import Pairs, Prover
from preimage.atlas.proofs.quick_bounds import Screen

# Own charts in play, rounds of search for a bad corner, and rounds that improve the multipliers.
_STAGES = ((1, 2, 1), (1, 4, 4), (4, 20, 8))
_SCALES = (1.0, 1.003, 1.01, 1.03, 1.06, 1.1, 1.2, 1.4, 2.0)


class LinfProver(Prover):
    is_trainable = True

    def prepare(self, x: Tensor) -> None:
        charts = self.charts
        # A box's centre may have another label than the image, and is found before the encoder.
        self.labels = charts.scores(charts.coordinates(self.pixels)).argmin(1) // charts.per_class
        self.pixels, self.pair_images = x.flatten(1), 2 + charts.rank

    def screen(self, rows: slice, goal: Tensor, search: bool) -> tuple[Screen, Tensor]:
        centre, widths = self.encoder.box(self.pixels[rows], goal[:, None])
        screen = self.screen_at(rows, centre, widths.norm(dim=1))
        return screen, goal[:, None] * screen.box_ratios(widths)

    def holds(self, pairs: Pairs, goal: Tensor, search: bool) -> Tensor:
        return holds_in_box(pairs, *self.encoder.box(pairs.pixels, goal[:, None]))


def holds_in_box(pairs: Pairs, centre: Tensor, widths: Tensor) -> Tensor:
    """Whether each pair is proved safe in the box of that `centre` and half-`widths [P, n]`."""
    proved = torch.zeros_like(pairs.rival, dtype=torch.bool)
    left = torch.arange(len(pairs), device=centre.device)
    for stage in _STAGES:
        least, worst = _least_margin(pairs, centre[left], widths[left], *stage)
        proved[left] = least > 0
        kept = (~proved[left]).nonzero()[:, 0]
        if len(kept) and stage == _STAGES[-2]:
            kept = kept[~pairs[kept].are_lost(worst[kept])]
        if not len(kept):
            break
        left, pairs = left[kept], pairs[kept]
    return proved


def _least_margin(
    pairs: Pairs, centre: Tensor, widths: Tensor, own_count: int, rounds: int, refinements: int
) -> tuple[Tensor, Tensor]:
    """A lower bound `[P]` on Δ over a box, less rounding, and the worst point that was found."""
    charts, pair_margins = pairs.charts, pairs.pair_margins(own_count)
    centred = centre - charts.mean
    tolerance = charts.rounding_margin(centred.norm(dim=1) + widths.norm(dim=1))
    origin = charts.to_basis(centred)
    projections = at_centre = pair_margins.at(origin[:, None])
    shares = first_shares(projections.margins)
    gradient = pair_margins.half_gradient(projections, shares)[:, 0]
    change = torch.zeros_like(centre)
    for index in range(rounds):
        # Averaging the corners stops the search from jumping between two of them.
        change.lerp_(gradient.sign().mul_(widths).neg_(), max(0.35, 1 / (1 + 0.4 * index)))
        projections = pair_margins.at((origin + charts.to_basis(change))[:, None])
        if own_count > 1:
            shares = shift_shares(shares, projections.margins, 0.25 * 0.85**index)
        gradient = pair_margins.half_gradient(projections, shares)[:, 0]

    # The own charts' term is convex, so its tangent at `change` lies below it.
    own_shift = (projections.own - at_centre.own)[..., :-1].square().sum(-1)
    constant = (shares * (at_centre.margins - own_shift)).sum((1, 2)) - tolerance
    tangent = Projections(at_centre.rival, projections.own)
    slopes = pair_margins.half_gradient(tangent, shares)[:, 0].mul_(widths)
    loss = 2 * slopes.abs().sum(1) + charts.curvature[pairs.rival] * widths.square().sum(1)
    if charts.rank and not (constant > loss).all():
        free = widths.topk(max(1, int((widths > 0).sum(1).max())), sorted=False).indices
        columns = (pairs.rival[:, None] * widths.shape[1] + free).flatten()
        directions = charts.pixel_columns.index_select(0, columns).unflatten(0, free.shape).mT
        start = (projections.rival - at_centre.rival)[:, 0, :-1]
        directions = directions.contiguous().mul_(widths.gather(1, free)[:, None])
        loss = torch.minimum(
            loss, _dual_loss(slopes.gather(1, free), directions, start, refinements)
        )
    return constant - loss, centre + change


def _dual_loss(slopes: Tensor, directions: Tensor, start: Tensor, refinements: int) -> Tensor:
    """An upper bound on ‖Vu‖² − 2 b·u over u in [−1, 1]ⁿ, for b `[P, n]` and V `[P, r, n]`."""
    rank = directions.shape[1]
    identity = torch.eye(rank, dtype=directions.dtype, device=directions.device).expand(
        len(directions), -1, -1
    )
    spread = 0.5 * directions.square().sum((1, 2)).sqrt()[:, None, None] * identity
    # Ascent on the relaxed problem, in which each u is a unit vector, yields the multipliers.
    along = torch.cat([start[:, None], spread], 1)
    for _ in range(refinements):
        gradients = along @ directions
        gradients[:, 0] -= slopes
        multipliers = gradients.square().sum(1).sqrt_().add_(1e-9)
        along = (gradients / multipliers[:, None]) @ directions.mT

    # Any multiples of them above the largest eigenvalue are admissible; float64 keeps that exact.
    multipliers = multipliers.double()
    scaled = torch.cat([slopes[:, None], directions], 1).double() / multipliers.sqrt()[:, None]
    gram = scaled @ scaled.mT
    eigenvalues, vectors = torch.linalg.eigh(gram[:, 1:, 1:])
    coupling = (gram[:, :1, 1:] @ vectors).square()
    scales = multipliers.new_tensor(_SCALES) * (eigenvalues[:, -1:] + 1e-4).clamp(min=1)
    inner = gram[:, :1, 0] + (coupling / (scales[..., None] - eigenvalues[:, None])).sum(-1)
    losses: Tensor = scales * multipliers.sum(1, keepdim=True) + inner / scales
    return losses.amin(1).to(slopes.dtype)
