"""The L0 proof: each pixel that changes costs 1, however far its channels move."""

import torch
from torch import Tensor

from preimage.atlas.proofs.budget import BudgetProver


class L0Prover(BudgetProver):
    def prepare(self, x: Tensor) -> None:
        super().prepare(x)
        self.largest = x.shape[2:].numel()

    def cost(self, moves: Tensor) -> Tensor:
        return torch.ones_like(moves[:, : int(self.largest)])

    def most(self, gains: Tensor, ends: Tensor, budget: Tensor) -> Tensor:
        best = self.by_pixel(gains.amax(1).clamp(min=0)).topk(int(budget.max())).values
        return (best * (torch.arange(best.shape[1], device=best.device) < budget)).sum(1)
