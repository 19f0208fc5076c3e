"""The substitute networks of the paper's black-box attacks, for 28×28 grey images."""

import torch
from torch import nn

GRADIENT_MILLISECONDS = {"A": 0.08, "B": 0.15, "E": 0.01}


def substitute_network(name: str) -> nn.Module:
    layers: list[nn.Module]
    if name == "A":
        layers = [nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()]
        layers += [nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()]
        layers += [nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten()]
        layers += [nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    elif name == "B":
        layers = [nn.Dropout(0.2), nn.Conv2d(1, 64, 8, 2, 3), nn.ReLU()]
        layers += [nn.Conv2d(64, 128, 6, 2), nn.ReLU()]
        # A 5×5 convolution of a 5×5 map is a dense layer.
        layers += [nn.Flatten(), nn.Linear(128 * 25, 128), nn.ReLU()]
        layers += [nn.Dropout(0.5), nn.Linear(128, 10)]
    else:
        layers = [nn.Flatten(), nn.Linear(784, 200), nn.ReLU()]
        layers += [nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    network: nn.Module = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network
