"""The bound for L0 and L1: a semidefinite dual with a price on the budget."""

from abc import abstractmethod

import torch
from torch import Tensor

from preimage.atlas.pair_margins import first_shares, shift_shares
from preimage.atlas.proofs.prover import Pairs
from preimage.atlas.proofs.sparse import SparseProver

# Own charts in play, rounds of search for the worst change, and rounds that fit the multipliers.
_STAGES = ((1, 1, 0), (1, 2, 1), (4, 2, 8))
_PRICE_BISECTIONS = 10


class BudgetProver(SparseProver):
    """Each pixel may move to one of its two ends, and all moves together must fit a budget."""

    @abstractmethod
    def cost(self, moves: Tensor) -> Tensor:
        """`[P, pixels]`: how much of the budget the `moves [P, n]` of each pixel take."""

    @abstractmethod
    def most(self, gains: Tensor, ends: Tensor, budget: Tensor) -> Tensor:
        """`[P]`: at least the most that fits `budget [P, 1]`, if each value gains a convex function
        of its move that is 0 at 0, and `gains [P, 2, n]` at its `ends`.
        """

    def holds(self, pairs: Pairs, goal: Tensor, search: bool) -> Tensor:
        proved = torch.zeros_like(goal, dtype=torch.bool)
        left = torch.arange(len(pairs), device=goal.device)
        budget = (goal.floor() if self.is_whole else goal)[:, None]
        for stage in _STAGES:
            proved[left] = self._least_margin(pairs, budget[left], *stage) > 0
            if not len(kept := (~proved[left]).nonzero()[:, 0]):
                break
            left, pairs = left[kept], pairs[kept]
        return proved

    def _least_margin(
        self, pairs: Pairs, budget: Tensor, own_count: int, rounds: int, fits: int
    ) -> Tensor:
        """A lower bound `[P]` on Δ within the budget, less rounding."""
        charts, pair_margins = pairs.charts, pairs.pair_margins(own_count)
        ends = torch.stack([-pairs.pixels, 1 - pairs.pixels], 1)
        ends = ends.clamp_(-budget[..., None], budget[..., None])
        origin, change = pairs.pixels - charts.mean, torch.zeros_like(pairs.pixels)
        reach = origin.norm(dim=1) + (budget[:, 0] * self.channels).sqrt()
        projections = pair_margins.at(charts.to_basis(origin)[:, None])
        shares = first_shares(projections.margins)
        gradient = pair_margins.half_gradient(projections, shares)[:, 0]
        # The rival's largest σ² is always admissible.
        weights, spread = (
            charts.curvature[pairs.rival, None],
            2 * charts.column_lengths[pairs.rival],
        )
        factor = 2 * torch.eye(charts.rank).to(origin)
        least = torch.full_like(reach, -torch.inf, dtype=torch.float64)
        for index in range(rounds + fits):
            worst, proposed = self._relaxed(gradient, ends, spread, budget)
            change.lerp_(worst, 0.7 if index else 1)
            projections = pair_margins.at(charts.to_basis(origin + change)[:, None])
            if own_count > 1:
                shares = shift_shares(shares, projections.margins, 0.25 * 0.8**index)
            gradient = pair_margins.half_gradient(projections, shares)[:, 0]
            if index < rounds - (not fits):
                continue
            if fits and charts.rank:
                directions = charts.pixel_directions[pairs.rival]
                scaled = directions * proposed.double().rsqrt()[:, None]
                values, vectors = torch.linalg.eigh(scaled @ scaled.mT)
                # Any multiple above the largest eigenvalue is admissible; float64 keeps that exact.
                weights = proposed * values[:, -1:] * (1 + 1e-6)
                # The relaxed problem's factor grows where the multipliers were too small.
                factor = factor @ (vectors * values.clamp(0.3, 2)[:, None] ** 1.5 @ vectors.mT).to(
                    factor
                )
                spread = (factor @ directions).square_().sum(1).sqrt_()
            tolerance = charts.rounding_margin(reach + change.norm(dim=1))
            margin = (shares * projections.margins).sum((1, 2)) - tolerance
            parts = gradient, change, weights, ends, budget
            least = least.maximum(margin - self._loss(*(part.double() for part in parts)))
        return least

    def _loss(
        self, gradient: Tensor, change: Tensor, weights: Tensor, ends: Tensor, budget: Tensor
    ) -> Tensor:
        """The most of Σ λ (δ − δ₀)² − 2 g (δ − δ₀) within the budget, where δ₀ is `change`."""
        slopes = 2 * (gradient + weights * change)
        at_zero = (change * (slopes - weights * change)).sum(1)
        return at_zero + self.most(ends * (weights[:, None] * ends - slopes[:, None]), ends, budget)

    def _relaxed(
        self, gradient: Tensor, ends: Tensor, spread: Tensor, budget: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean worst change of the relaxed problem, and the multipliers that go with it.

        A pixel is the more likely to move, the further its worth is above the price of its cost.
        Nothing here bears on soundness.
        """
        moves = ends[:, 0].where(gradient > 0, ends[:, 1])
        worth, cost = self.by_pixel(-2 * gradient * moves), self.cost(moves)
        doubt = self.by_pixel((spread * moves).square()) + 1e-8
        low, high = 0 * budget, 2 * (worth / (cost + 1e-6)).amax(1, keepdim=True) + 2
        for _ in range(_PRICE_BISECTIONS):
            price = (low + high) / 2
            excess = torch.addcmul(worth, price, cost, value=-1)
            root = torch.addcmul(doubt, excess, excess).sqrt_()
            chances = excess.div_(root).add_(1).mul_(0.5)
            is_over = (chances * cost).sum(1, keepdim=True) > budget
            low, high = price.where(is_over, low), high.where(is_over, price)
        # A larger multiplier would make a move to the other end worth its price.
        far = ends.abs().amax(1)
        limit = price * self.cost(far) / self.by_pixel(far.square()).clamp(min=1e-8)
        limit = limit.repeat(1, self.channels) + 2 * gradient.abs() / far.clamp(min=1e-4)
        proposed = (root / self.by_pixel(moves.square()).clamp(min=1e-4)).repeat(1, self.channels)
        return chances.repeat(1, self.channels) * moves, proposed.minimum(limit) + 1e-3
