"""Random resizing and padding (Xie et al., 2018)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.errors import require
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended


class ResizePad(nn.Module):
    """Enlarges the batch by a random amount, and lays it at a random place on a black canvas."""

    def __init__(self, growth: float) -> None:
        super().__init__()
        require(growth >= 1, "growth must be 1 or more")
        self.growth = growth

    def on_canvas(self, x: Tensor) -> Tensor:
        share, size, padding = float(torch.rand(())), [], list[int]()
        for side in x.shape[2:]:
            spare = math.ceil(side * self.growth - 1e-6) - side
            grown = int(share * spare)
            before = int(torch.randint(spare - grown + 1, ()))
            size.append(side + grown)
            padding = [before, spare - grown - before, *padding]
        return functional.pad(functional.interpolate(x, size, mode="nearest-exact"), padding)

    def forward(self, x: Tensor) -> Tensor:
        # The original's network takes any size. Most do not, so the canvas is scaled back.
        resized: Tensor = functional.interpolate(self.on_canvas(x), x.shape[2:], mode="bilinear")
        return resized


def build(context: BuildContext, classifier: nn.Module, growth: float = 331 / 299) -> nn.Module:
    return Defended(ResizePad(growth), classifier)
