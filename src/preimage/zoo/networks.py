"""The small networks that the defences share."""

import torch
from torch import Tensor, nn


class Defended(nn.Module):
    """A classifier behind a transformation of its input."""

    def __init__(self, defence: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.defence, self.classifier = defence, classifier

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.classifier(self.defence(x))
        return scores


class _Centre(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 2 * x - 1


def small_classifier(shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Two convolutions for grey images; four, with batch normalisation, for colour."""
    channels, height, width = shape
    layers: list[nn.Module] = [_Centre()]
    if channels == 1:
        layers += [nn.Conv2d(1, 16, 5, padding=2), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        layers += [nn.Conv2d(16, 48, 5, 2, 2), nn.ReLU(), nn.Flatten()]
        flat = 48 * -(-height // 4) * -(-width // 4)
        layers += [nn.Linear(flat, 96), nn.ReLU(), nn.Linear(96, classes)]
    else:
        for wider in (32, 64, 128, 192):
            layers += [nn.Conv2d(channels, wider, 3, padding=1, bias=False)]
            layers += [nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(wider), nn.ReLU()]
            channels = wider
        flat = channels * -(-height // 16) * -(-width // 16)
        layers += [nn.Flatten(), nn.Linear(flat, classes)]
    # This layout runs pooling and convolutions over twice as fast on a CPU.
    network: nn.Module = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def activations(classifier: nn.Module) -> list[str]:
    """The paths of the activation modules; without any, of all weighted layers but the last."""
    kinds = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.ReLU6, nn.Tanh)
    modules = list(classifier.named_modules())
    weighted = [path for path, part in modules if isinstance(part, nn.Conv2d | nn.Linear)]
    return [path for path, part in modules if isinstance(part, kinds)] or weighted[:-1]
