"""Total-variation minimisation from a random half of the pixels (Guo et al., 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.errors import require
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended


def minimise_variation(x: Tensor, kept: Tensor, weight: float, steps: int) -> Tensor:
    """The z that minimises ½ ‖kept · (z − x)‖² + weight · Σ |differences of neighbours in z|.

    This is Chambolle and Pock's method, whose two step sizes must multiply to 1/8 or less.
    """
    primal = 0.125 / weight
    dual = 1 / (8 * primal)

    def blur(values: Tensor) -> Tensor:
        return functional.avg_pool2d(values, 3, 1, 1)

    z = torch.where(kept > 0, x, blur(kept * x) / blur(kept).clamp(min=1e-3))
    ahead, pull, damping = z, primal * kept * x, 1 / (1 + primal * kept)
    down, across = torch.zeros_like(z[..., 1:, :]), torch.zeros_like(z[..., 1:])
    for _ in range(steps):
        down.add_(ahead.diff(dim=-2), alpha=dual).clamp_(-weight, weight)
        across.add_(ahead.diff(dim=-1), alpha=dual).clamp_(-weight, weight)
        moved = z + pull
        moved[..., :-1, :].add_(down, alpha=primal)
        moved[..., 1:, :].sub_(down, alpha=primal)
        moved[..., :-1].add_(across, alpha=primal)
        moved[..., 1:].sub_(across, alpha=primal)
        ahead, z = torch.lerp(z, moved.mul_(damping), 2), moved
    return z.clamp(0, 1)


class TotalVariation(nn.Module):
    def __init__(self, keep: float, weight: float, steps: int) -> None:
        super().__init__()
        require(0 < keep <= 1 and weight > 0, "keep must be from 0 to 1, and weight above 0")
        self.keep, self.weight, self.steps = keep, weight, steps

    def forward(self, x: Tensor) -> Tensor:
        kept = (torch.rand_like(x[:, :1]) < self.keep).to(x.dtype)
        return minimise_variation(x.detach(), kept, self.weight, self.steps)


def build(
    context: BuildContext,
    classifier: nn.Module,
    keep: float = 0.5,
    weight: float = 0.03,
    steps: int = 20,
) -> nn.Module:
    return Defended(TotalVariation(keep, weight, steps), classifier)
