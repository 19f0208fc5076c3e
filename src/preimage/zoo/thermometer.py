"""Thermometer encoding (Buckman et al., 2018), without their adversarial training."""

import copy

import torch
from torch import Tensor, nn

from preimage.errors import require
from preimage.hardening.training import train_classifier
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended


class Thermometer(nn.Module):
    """`[N, C, H, W] -> [N, C × levels, H, W]`: entry k is 1 where the pixel is above k / levels."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def _above(self, x: Tensor) -> Tensor:
        marks = torch.arange(self.levels, device=x.device).view(-1, 1, 1) / self.levels
        return (x[:, :, None] - marks).flatten(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self._above(x) > 0).to(x.dtype)

    def ramp(self, x: Tensor) -> Tensor:
        """The stand-in with which Athalye et al. broke it."""
        return (self._above(x) * self.levels).clamp(0, 1)


def _widened(classifier: nn.Module, channels: int, levels: int) -> nn.Module:
    """A copy that takes the code, and starts out reading it as the pixel that it stands for."""
    classifier = copy.deepcopy(classifier)
    first = next((part for part in classifier.modules() if list(part.parameters(False))), None)
    if not (isinstance(first, nn.Conv2d) and first.in_channels == channels and first.groups == 1):
        first = nn.Conv2d(channels, channels, 1, bias=False)
        first.weight.data = torch.eye(channels)[..., None, None]
        classifier = nn.Sequential(first, classifier)
    weight = first.weight.detach().repeat_interleave(levels, 1) / levels
    first.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
    first.in_channels *= levels
    return classifier


def build(
    context: BuildContext, classifier: nn.Module, levels: int = 16, epochs: float = 1
) -> nn.Module:
    require(levels >= 2, "levels must be 2 or more")
    return context.trained(
        f"thermometer-{levels}-{epochs:g}",
        lambda: Defended(Thermometer(levels), _widened(classifier, context.shape[0], levels)),
        lambda model: train_classifier(
            "thermometer", model, context.data, epochs, context.run, rate=3e-4
        ),
        classifier,
    )
