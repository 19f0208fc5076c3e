"""The L1 proof: each value costs as much as it moves."""

from torch import Tensor

from preimage.atlas.proofs.budget import BudgetProver
from preimage.threats.l1 import knapsack


class L1Prover(BudgetProver):
    is_whole = False

    def prepare(self, x: Tensor) -> None:
        super().prepare(x)
        self.largest, self.stretch = x.shape[1:].numel(), self.encoder.slope

    def cost(self, moves: Tensor) -> Tensor:
        return moves.abs()

    def most(self, gains: Tensor, ends: Tensor, budget: Tensor) -> Tensor:
        # A convex gain lies below its chord, so each way to move is an item of a knapsack.
        room = ends.abs().flatten(1)
        rates = gains.flatten(1) / room.clamp(min=1e-300)
        return (rates * knapsack(rates, room, budget)).sum(1)
