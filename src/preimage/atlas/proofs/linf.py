"""The L∞ bound: a semidefinite dual over the threat's box. docs/proofs.md derives it."""

import torch
from torch import Tensor

from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.pair_margins import Projections, first_shares, shift_shares
from preimage.atlas.proofs.pairs import Pairs

# Own charts in play, rounds of search for a bad corner, and rounds that improve the multipliers.
_STAGES = ((1, 2, 1), (1, 4, 4), (4, 20, 8))
_BISECTIONS = 11
_STRETCHES = (1.0, 1.003, 1.01, 1.03, 1.06, 1.1, 1.2, 1.4, 2.0)


def holds(pairs: Pairs, curve: ToneCurve, radius: Tensor) -> Tensor:
    """Whether each pair is proved safe within its `radius [P]`."""
    proved = torch.zeros_like(radius, dtype=torch.bool)
    left = torch.arange(len(pairs), device=radius.device)
    for stage in _STAGES:
        least = _least_margin(pairs, *curve.box(pairs.pixels, radius[left, None]), *stage)
        proved[left] = least > 0
        kept = (~proved[left]).nonzero()[:, 0]
        if not len(kept):
            break
        left, pairs = left[kept], pairs[kept]
    return proved


def bisect(pairs: Pairs, curve: ToneCurve, unproved: Tensor) -> Tensor:
    """The largest radius `[P]` below `unproved [P]` that bisection can prove."""
    proved = torch.zeros_like(unproved)
    for _ in range(_BISECTIONS):
        middle = (proved + unproved) / 2
        is_safe = holds(pairs, curve, middle)
        proved, unproved = middle.where(is_safe, proved), unproved.where(is_safe, middle)
    return proved


def _least_margin(
    pairs: Pairs, centre: Tensor, widths: Tensor, own_count: int, rounds: int, refinements: int
) -> Tensor:
    """A lower bound `[P]` on Δ, less rounding, over the box of `centre` and half-`widths`."""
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
    gradient = pair_margins.half_gradient(Projections(at_centre.rival, projections.own), shares)[
        :, 0
    ]
    slopes = gradient.mul_(widths)
    loss = 2 * slopes.abs().sum(1) + charts.curvature[pairs.rival] * widths.square().sum(1)
    if charts.rank and not (constant > loss).all():
        free = widths.topk(max(1, int((widths > 0).sum(1).max())), sorted=False).indices
        columns = (pairs.rival[:, None] * widths.shape[1] + free).flatten()
        bends = charts.pixel_columns.index_select(0, columns).unflatten(0, free.shape).mT
        start = (projections.rival - at_centre.rival)[:, 0, :-1]
        bends = bends.contiguous().mul_(widths.gather(1, free)[:, None])
        loss = torch.minimum(loss, _dual_loss(slopes.gather(1, free), bends, start, refinements))
    return constant - loss


def _dual_loss(slopes: Tensor, bends: Tensor, start: Tensor, refinements: int) -> Tensor:
    """An upper bound on ‖Vu‖² − 2 b·u over u in [−1, 1]ⁿ, for b `[P, n]` and V `[P, r, n]`."""
    rank = bends.shape[1]
    identity = torch.eye(rank, dtype=bends.dtype, device=bends.device).expand(len(bends), -1, -1)
    spread = 0.5 * bends.square().sum((1, 2)).sqrt()[:, None, None] * identity
    # Ascent on the relaxed problem, in which each u is a unit vector, yields the multipliers.
    pull = torch.cat([start[:, None], spread], 1)
    for _ in range(refinements):
        forces = pull @ bends
        forces[:, 0] -= slopes
        multipliers = forces.square().sum(1).sqrt_().add_(1e-9)
        pull = (forces / multipliers[:, None]) @ bends.mT

    # Any multiples of them above the largest eigenvalue are admissible; float64 keeps that exact.
    multipliers = multipliers.double()
    scaled = torch.cat([slopes[:, None], bends], 1).double() / multipliers.sqrt()[:, None]
    gram = scaled @ scaled.mT
    eigenvalues, turn = torch.linalg.eigh(gram[:, 1:, 1:])
    coupling = (gram[:, :1, 1:] @ turn).square()
    stretches = multipliers.new_tensor(_STRETCHES) * (eigenvalues[:, -1:] + 1e-4).clamp(min=1)
    inner = gram[:, :1, 0] + (coupling / (stretches[..., None] - eigenvalues[:, None])).sum(-1)
    losses: Tensor = stretches * multipliers.sum(1, keepdim=True) + inner / stretches
    return losses.amin(1).to(slopes.dtype)
