"""The mean prediction over random crops, each rescaled to the full size (Guo et al., 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.errors import require
from preimage.zoo.build_context import BuildContext


class RandomCrops(nn.Module):
    def __init__(self, classifier: nn.Module, crops: int, share: float) -> None:
        super().__init__()
        require(crops >= 1 and 0 < share <= 1, "crops must be 1 or more, and share from 0 to 1")
        self.classifier, self.crops, self.share = classifier, crops, share

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[2:]
        height, width = (max(1, round(side * self.share)) for side in size)
        rows, columns = size[0] - height + 1, size[1] - width + 1
        # Small images have few crops, so one that is drawn twice is run once and counted twice.
        drawn, counts = torch.randint(rows * columns, (self.crops,)).unique(return_counts=True)
        scores = []
        for position, count in zip(drawn.tolist(), counts.tolist(), strict=True):
            top, left = divmod(position, columns)
            crop = x[..., top : top + height, left : left + width]
            scores.append(
                count * self.classifier(functional.interpolate(crop, size, mode="bilinear"))
            )
        return torch.stack(scores).sum(0) / self.crops


def build(
    context: BuildContext, classifier: nn.Module, crops: int = 30, share: float = 0.92
) -> nn.Module:
    """`share` is a crop's side over the image's."""
    return RandomCrops(classifier, crops, share)
