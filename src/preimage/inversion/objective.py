"""Equation 4 of the paper, on pixels in [0, 1]."""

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
