"""JPEG compression (Guo et al., 2018)."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from preimage.errors import require
from preimage.reports.pictures import as_picture
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended


class Jpeg(nn.Module):
    def __init__(self, quality: int) -> None:
        super().__init__()
        require(1 <= quality <= 100, "quality must be 1 to 100")
        self.quality = quality

    def forward(self, x: Tensor) -> Tensor:
        levels = np.empty((len(x), *x.shape[2:], x.shape[1]), np.uint8)
        for pixels, decoded in zip(x.detach().cpu().numpy(), levels, strict=True):
            buffer = io.BytesIO()
            as_picture(pixels).save(buffer, "JPEG", quality=self.quality)
            decoded[:] = np.asarray(Image.open(buffer, formats=["JPEG"])).reshape(decoded.shape)
        return torch.from_numpy(levels).permute(0, 3, 1, 2).to(x) / 255


def build(context: BuildContext, classifier: nn.Module, quality: int = 75) -> nn.Module:
    return Defended(Jpeg(quality), classifier)
