"""The L2 bound that knows that pixels stay in [0, 1]. docs/proofs.md derives it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from preimage.atlas.pair_margins import first_shares, into_ball, shift_shares
from preimage.atlas.proofs.prover import Pairs, Prover
from preimage.atlas.proofs.quick_bounds import Screen

# Own charts in play, and rounds of search. Most pairs are settled by the first stage.
_STAGES = ((1, 1), (1, 3), (4, 12))
# For the largest radius: the one stage that clears a pair, and the one that measures the rest.
_CLEARING, _MEASURING = ((1, 3),), ((4, 10),)
_CONVEXITY = 0.02


class L2Prover(Prover):
    is_trainable, first_goal = True, None
    room = 0.0
    """How far a feature may stray from [0, 1]."""

    def prepare(self, x: Tensor) -> None:
        self.largest, self.stretch = self.pixels.shape[1] ** 0.5, self.encoder.slope

    def screen(self, rows: slice, goal: Tensor, search: bool) -> tuple[Screen, Tensor]:
        screen = self.screen_at(rows, self.pixels[rows], goal)
        # A search reaches the largest radius that holds, where the crudest bound clears few rivals.
        return screen, screen.radii(refined=384 if search else 32)

    def holds(self, pairs: Pairs, goal: Tensor, search: bool) -> Tensor:
        stages = _CLEARING if search else _STAGES
        return _reach(pairs, self.room, goal, goal, stages, False) >= goal

    def largest_radius(self, pairs: Pairs, quick: Tensor, goal: Tensor) -> Tensor:
        start = torch.minimum(quick.clamp(min=0.05), goal)
        return torch.maximum(_reach(pairs, self.room, goal, start, _MEASURING, True), quick)


class FeatureL2Prover(L2Prover):
    """The same over a whole ball, for features that no range confines."""

    room, first_goal = torch.inf, 0.02  # type: ignore[assignment]

    def prepare(self, x: Tensor) -> None:
        self.stretch = self.encoder.slope
        self.largest = x.shape[1:].numel() ** 0.5 * self.stretch

    def screen(self, rows: slice, goal: Tensor, search: bool) -> tuple[Screen, Tensor]:
        screen, radii = super().screen(rows, goal, search)
        # The screen has paid for rounding only as far as `goal`.
        return screen, radii.where(radii.isinf(), radii.minimum(goal[:, None]))


def _reach(
    pairs: Pairs,
    room: float,
    goal: Tensor,
    trial: Tensor,
    stages: Sequence[tuple[int, int]],
    moves: bool,
) -> Tensor:
    proved = torch.zeros_like(goal)
    change = torch.zeros_like(pairs.pixels)
    left = torch.arange(len(pairs), device=goal.device)
    for index, (own_count, rounds) in enumerate(stages):
        limit = goal[left] if moves else None
        found, change, trial = _search(pairs, room, change, trial, limit, own_count, rounds)
        proved[left] = torch.maximum(proved[left], found)
        kept = (proved[left] < goal[left]).nonzero()[:, 0]
        if len(kept) and not moves and index == len(stages) - 2:
            kept = kept[~pairs[kept].are_lost((pairs.pixels + change)[kept])]
        if not len(kept):
            break
        left, pairs, change, trial = left[kept], pairs[kept], change[kept], trial[kept]
    return proved


def _search(
    pairs: Pairs,
    room: float,
    change: Tensor,
    trial: Tensor,
    goal: Tensor | None,
    own_count: int,
    rounds: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The radius proved, the worst change found, and the trial radius, which moves up to `goal`."""
    charts, pair_margins = pairs.charts, pairs.pair_margins(own_count)
    low, high = -room - pairs.pixels, 1 + room - pairs.pixels
    curvature = charts.curvature[pairs.rival]
    damping = 0.5 * charts.curvature[pairs.own[:, :1]]
    origin = pairs.pixels - charts.mean
    # The margin for rounding grows with the radius, so a search says beforehand how far it goes.
    limit = trial if goal is None else torch.minimum(goal, 2 * trial + 0.5)
    tolerance = charts.rounding_margin(origin.norm(dim=1) + limit)
    projections = pair_margins.at(charts.to_basis(origin + change)[:, None])
    margins = projections.margins
    shares = first_shares(margins)
    gradient = pair_margins.half_gradient(projections, shares)[:, 0]
    proved = torch.zeros_like(trial)
    for index in range(rounds):
        direction = torch.mul(change, damping).sub_(gradient)
        change, scale = into_ball(direction, low, high, trial[:, None], 2)
        projections = pair_margins.at(charts.to_basis(origin + change)[:, None])
        margins = projections.margins
        if own_count > 1 and index % 2 == 0:
            shares = shift_shares(shares, margins, 0.4 * 0.8**index)
        gradient = pair_margins.half_gradient(projections, shares)[:, 0]
        # Below this floor the Lagrangian is not convex, and the bound would be false.
        multiplier = torch.maximum((1 / scale - damping)[:, 0], curvature + _CONVEXITY)
        margin = (shares * margins).sum((1, 2)) - tolerance
        at_change = margin + multiplier * torch.linalg.vector_norm(change, dim=1).square()
        if own_count > 1 or index + 1 == rounds:
            least = at_change + _largest_decrease(
                change, gradient, low, high, multiplier, curvature
            )
            proved = torch.maximum(proved, (least / multiplier).clamp(min=0).sqrt())
        if goal is not None:
            trial = torch.minimum((at_change / multiplier).clamp(min=1e-6).sqrt(), limit)
    return torch.minimum(proved, limit), change, trial


def _largest_decrease(
    change: Tensor, gradient: Tensor, low: Tensor, high: Tensor, weight: Tensor, curvature: Tensor
) -> Tensor:
    """A lower bound on how far Δ + λ‖δ‖² falls from `change` within the box, pixel by pixel."""
    convexity = (weight - curvature)[:, None]
    slope = torch.addcmul(gradient, change, weight[:, None])
    step = torch.addcmul(change, slope, -1 / convexity).clamp_(low, high).sub_(change)
    return 2 * slope.addcmul_(step, convexity / 2).mul_(step).sum(1)
