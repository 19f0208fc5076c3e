"""Equation 4 of the paper, on pixels in [0, 1]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

PAPER_BETA = 0.5


def prior_weight(beta: float) -> float:
    """The factor on ‖z‖². The paper's β = 0.5, at its 100 latents and 784 pixels, gives 0.49.

    The paper averages over latents and pixels, which would tie the meaning of β to their number.
    """
    return 0.98 * beta


PRIOR_WEIGHT = prior_weight(PAPER_BETA)


def objective(x: Tensor, generated: Tensor, latents: Tensor, weight: float) -> Tensor:
    """‖x − G(z, c)‖² + weight ‖z‖², for images `[..., C, H, W]` and latents `[..., d]`."""
    return (x - generated).square().sum((-3, -2, -1)) + weight * latents.square().sum(-1)


Generate = Callable[[Tensor, Tensor], Tensor]
"""`G(z [M, d], c [M]) -> [M, C, H, W]`."""


@dataclass(frozen=True)
class Problem:
    """What the iterative solvers minimise over z, row by row."""

    generate: Generate
    weight: float
    """On ‖z‖²."""

    def losses(self, x: Tensor, latents: Tensor, labels: Tensor) -> Tensor:
        """`[M]`, for one image, latent and class in each row."""
        return objective(x, self.generate(latents, labels), latents, self.weight)

    def losses_and_gradients(
        self, x: Tensor, latents: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        # The caller may have turned gradients off; tensors from inference mode need copying.
        with torch.inference_mode(False), torch.enable_grad():
            live = latents.clone().requires_grad_()
            generated = self.generate(live, labels.clone())
            residuals = generated.detach() - x
            (pulled,) = torch.autograd.grad(generated, live, residuals.to(generated.dtype))
        distances = torch.linalg.vector_norm(residuals.flatten(1), dim=1).square()
        losses = distances + self.weight * latents.square().sum(1)
        return losses, 2 * (pulled + self.weight * latents)
