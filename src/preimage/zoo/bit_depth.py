"""Bit-depth reduction (Guo et al., 2018)."""

from torch import Tensor, nn

from preimage.errors import require
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended


class BitDepth(nn.Module):
    def __init__(self, bits: int) -> None:
        super().__init__()
        require(bits >= 1, "bits must be 1 or more")
        self.top: int = 2**bits - 1

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.top).round() / self.top


def build(context: BuildContext, classifier: nn.Module, bits: int = 3) -> nn.Module:
    return Defended(BitDepth(bits), classifier)
