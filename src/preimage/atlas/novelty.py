"""How unlike its training images an image is, for an atlas behind a network of our own.

Such a network maps even noise close to some class, so the pixels are asked as well.
"""

import torch
from torch import Tensor, nn

from preimage.atlas.training.initialisation import principal_components

_COMPONENTS, _USUAL_SHARE = 48, 0.99


class PixelNovelty(nn.Module):
    """The larger of the loss and of the distance from the main components, each over its usual."""

    mean: Tensor
    basis: Tensor
    usual: Tensor

    def __init__(self, mean: Tensor, basis: Tensor, usual: Tensor) -> None:
        super().__init__()
        for name, tensor in {"mean": mean, "basis": basis, "usual": usual}.items():
            self.register_buffer(name, tensor)

    @classmethod
    def fitted(cls, images: Tensor, losses: Tensor) -> "PixelNovelty":
        """To training `images [N, C, H, W]`, and their least `losses [N]`."""
        pixels = images.flatten(1)
        count = max(1, min(_COMPONENTS, len(pixels) // 10, pixels.shape[1] // 4))
        novelty = cls(pixels.mean(0), principal_components(pixels, count)[0], losses.new_ones(2))
        novelty.usual = novelty.measures(images, losses).quantile(_USUAL_SHARE, 0).clamp(1e-3, 6e4)
        return novelty

    def measures(self, x: Tensor, losses: Tensor) -> Tensor:
        pixels = x.flatten(1).to(self.mean)
        centred = pixels - self.mean
        outside = centred.square().sum(1) - (centred @ self.basis.T).square().sum(1)
        contrast = (pixels - pixels.mean(1, keepdim=True)).square().sum(1)
        return torch.stack([losses, (outside / (contrast + 1).sqrt()).to(losses)], 1)

    def forward(self, x: Tensor, losses: Tensor) -> Tensor:
        return (self.measures(x, losses) / self.usual.to(losses)).amax(1)
