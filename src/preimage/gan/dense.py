"""The default networks: dense layers that the class scales and shifts. They suit a CPU."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.runtime.kernels import Linear

Shape = tuple[int, int, int]


class ClassLayers(nn.Module):
    """Dense layers, each scaled and shifted by the class, then rectified."""

    def __init__(self, sizes: list[int], classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(a, b, bias=False) for a, b in pairwise(sizes))
        self.scales = nn.ParameterList(torch.ones(classes, size) for size in sizes[1:])
        self.shifts = nn.ParameterList(0.2 * torch.randn(classes, size) for size in sizes[1:])

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        for layer, scales, shifts in zip(self.layers, self.scales, self.shifts, strict=True):
            hidden = layer(hidden)
            scale = functional.embedding(labels, scales.to(hidden.dtype))
            shift = functional.embedding(labels, shifts.to(hidden.dtype))
            hidden = functional.leaky_relu(torch.addcmul(shift, hidden, scale), 0.1)
        return hidden


class DenseGenerator(nn.Module):
    """`G(z [M, d], c [M]) -> [M, C, H, W]` in [0, 1]."""

    def __init__(self, shape: Shape, classes: int, latent_size: int, width: int) -> None:
        super().__init__()
        self.shape = shape
        self.hidden = ClassLayers([latent_size, width // 2, width, width], classes)
        self.pixels = Linear(width, math.prod(shape))

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        return torch.sigmoid(self.pixels(self.hidden(latents, labels))).view(-1, *self.shape)


class DenseCritic(nn.Module):
    """`D(x [M, C, H, W], c [M]) -> [M]`."""

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        super().__init__()
        self.hidden = ClassLayers([math.prod(shape), width, width // 2, width // 2], classes)
        self.score = Linear(width // 2, 1)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.score(self.hidden(2 * images.flatten(1) - 1, labels))[:, 0]


class Encoder(nn.Module):
    """Guesses the best latent of each class, and how far each coordinate can move from there."""

    def __init__(self, shape: Shape, classes: int, latent_size: int, width: int) -> None:
        super().__init__()
        self.shared = nn.Sequential(
            Linear(math.prod(shape), width), nn.SiLU(), Linear(width, width // 2), nn.SiLU()
        )
        self.hidden = ClassLayers([width // 2] * 3, classes)
        self.guess = Linear(width // 2, 2 * latent_size)

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For `images [N, C, H, W]` and `labels [N, k]`: latents and spreads, each `[N, k, d]`."""
        shared = self.shared(images.flatten(1)).repeat_interleave(labels.shape[1], 0)
        guess = self.guess(self.hidden(shared, labels.flatten())).to(images.dtype)
        latents, spread = guess.unflatten(0, labels.shape).chunk(2, -1)
        return latents, torch.sigmoid(spread - 1) + 1e-3
