"""The paper's networks, for any image shape. Training them needs a GPU."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.gan.dense import Shape


def _leaky(*layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.LeakyReLU(0.2))))


def _halved_sizes(shape: Shape) -> list[tuple[int, int]]:
    """The image's size after 3, 2, 1 and 0 convolutions of stride 2: 4, 7, 14 and 28 for MNIST."""
    return [(math.ceil(shape[1] / step), math.ceil(shape[2] / step)) for step in (8, 4, 2, 1)]


class PaperGenerator(nn.Module):
    def __init__(self, shape: Shape, classes: int, latent_size: int) -> None:
        super().__init__()
        self.classes = classes
        self.sizes = _halved_sizes(shape)
        self.from_latent = _leaky(nn.Linear(latent_size, 1024))
        self.from_class = _leaky(nn.Linear(classes, 512), nn.Linear(512, 1024))
        self.joined = nn.Linear(2048, 256 * math.prod(self.sizes[0]))
        self.enlarging = nn.ModuleList(
            nn.ConvTranspose2d(a, b, 3, 2, 1) for a, b in [(256, 128), (128, 64), (64, shape[0])]
        )

    def forward(self, latents: Tensor, labels: Tensor) -> Tensor:
        one_hot = functional.one_hot(labels, self.classes).to(latents.dtype)
        both = torch.cat([self.from_latent(latents), self.from_class(one_hot)], 1)
        hidden = self.joined(both).view(-1, 256, *self.sizes[0])
        for layer, size in zip(self.enlarging, self.sizes[1:], strict=True):
            hidden = layer(functional.leaky_relu(hidden, 0.2), output_size=size)
        return (torch.tanh(hidden) + 1) / 2


class PaperCritic(nn.Module):
    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.from_image = _leaky(
            *(nn.Conv2d(a, b, 3, 2, 1) for a, b in [(shape[0], 128), (128, 256), (256, 512)])
        )
        self.from_class = _leaky(nn.Linear(classes, 1024), nn.Linear(1024, 2048))
        features = 512 * math.prod(_halved_sizes(shape)[0]) + 2048
        self.score = nn.Sequential(_leaky(nn.Linear(features, 1024)), nn.Linear(1024, 1))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        one_hot = functional.one_hot(labels, self.classes).to(images.dtype)
        features = [self.from_image(2 * images - 1).flatten(1), self.from_class(one_hot)]
        return self.score(torch.cat(features, 1))[:, 0]
