"""Algorithms 1 and 2 as published: RMSprop from random starts, for every class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from preimage.errors import require
from preimage.inversion.objective import Problem


@dataclass(frozen=True)
class PaperSolver:
    steps: int = 200
    """The paper's T."""
    starts: int = 10
    """The paper's N."""
    rate: float = 0.025

    def __post_init__(self) -> None:
        require(self.steps >= 0 and self.starts >= 1, "steps must be 0 or more, starts 1 or more")

    def solve(self, problem: Problem, x: Tensor, starts: Tensor) -> Tensor:
        """The best latent `[N, classes, d]` for `x [N, C, H, W]`, from `[N, classes, S, d]`."""
        losses, latents = self.descend(problem, x, starts, [self.steps])
        return best_start(losses[:, 0], latents)

    def descend(
        self, problem: Problem, x: Tensor, starts: Tensor, recorded: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The losses `[N, R, classes, S]` after each `recorded` step, and the last latents."""
        count, classes, tries, size = starts.shape
        targets = x.repeat_interleave(classes * tries, 0)
        labels = torch.arange(classes, device=x.device).repeat_interleave(tries).repeat(count)
        latents = starts.reshape(-1, size).clone()
        # torch.optim.RMSprop's update, with its defaults; making one costs a second of imports.
        mean_square = torch.zeros_like(latents)
        history = []
        for _ in range(self.steps):
            losses, gradients = problem.losses_and_gradients(targets, latents, labels)
            history.append(losses)
            mean_square.lerp_(gradients.square(), 0.01)
            latents.addcdiv_(gradients, mean_square.sqrt() + 1e-8, value=-self.rate)
        history.append(problem.losses(targets, latents, labels))
        kept = torch.stack([history[step].view(starts.shape[:3]) for step in recorded], 1)
        return kept, latents.view(starts.shape)


def best_start(losses: Tensor, latents: Tensor) -> Tensor:
    """From `losses [N, classes, S]` and `latents [N, classes, S, d]`: `[N, classes, d]`."""
    best = losses.nan_to_num(torch.inf).argmin(2)
    return latents.take_along_dim(best[:, :, None, None], 2)[:, :, 0]
