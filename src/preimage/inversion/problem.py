"""The problem that the iterative solvers share: minimise the objective over z, row by row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from preimage.inversion.objective import objective

Generate = Callable[[Tensor, Tensor], Tensor]
"""`G(z [M, d], c [M]) -> [M, C, H, W]`."""


@dataclass(frozen=True)
class Problem:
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
