"""What a pretrained network sees in place of a noisy image: a smaller one, with less noise."""

import math
from collections.abc import Sequence

import torch
from scipy import fft
from torch import Tensor, nn
from torch.nn import functional

SIDE = 112
_GREY, _WIDTH = 0.45, 32


def _cosines(size: int) -> Tensor:
    return torch.from_numpy(fft.dct(torch.eye(size).numpy(), axis=0, norm="ortho"))


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class Denoiser(nn.Module):
    """A Wiener filter on the low frequencies, and a small network that corrects its result."""

    gains: Tensor
    colours: Tensor
    down: Tensor
    across: Tensor
    cosines: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        channels, height, width = shape
        self.ratio = SIDE / math.sqrt(height * width)
        self.register_buffer("gains", torch.ones(channels, SIDE, SIDE))
        self.register_buffer("colours", _cosines(channels), persistent=False)
        self.register_buffer("cosines", _cosines(SIDE), persistent=False)
        for name, size in [("down", height), ("across", width)]:
            lowest = functional.pad(_cosines(size), (0, 0, 0, SIDE - size))
            self.register_buffer(name, lowest, persistent=False)
        self.fine = nn.Sequential(
            _convolution(8 * channels, _WIDTH), nn.ReLU(), _convolution(_WIDTH, _WIDTH), nn.ReLU()
        )
        self.coarse = nn.Sequential(
            *(_convolution(_WIDTH, 2 * _WIDTH, 2), nn.ReLU()),
            *(_convolution(2 * _WIDTH, 2 * _WIDTH), nn.ReLU()),
            *(nn.Conv2d(2 * _WIDTH, 4 * _WIDTH, 1), nn.PixelShuffle(2)),
        )
        self.last = nn.Sequential(
            *(nn.ReLU(), _convolution(_WIDTH, _WIDTH), nn.ReLU()),
            *(_convolution(_WIDTH, 4 * channels), nn.PixelShuffle(2)),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def spectrum(self, x: Tensor) -> Tensor:
        """`[N, C, SIDE, SIDE]`. The transform is orthonormal, so noise keeps its deviation."""
        lowest = self.down @ ((x - _GREY) @ self.across.T)
        return torch.einsum("kc,nchw->nkhw", self.colours, lowest)

    def picture(self, spectrum: Tensor) -> Tensor:
        planes = self.cosines.T @ (spectrum @ self.cosines)
        return torch.einsum("kc,nkhw->nchw", self.colours, planes) * self.ratio + _GREY

    def forward(self, x: Tensor) -> Tensor:
        spectrum = self.spectrum(x)
        filtered = self.picture(spectrum * self.gains)
        both = torch.cat([self.picture(spectrum) - filtered, 3 * (filtered - _GREY)], 1)
        fine = self.fine(functional.pixel_unshuffle(both, 2))
        return filtered + 0.2 * self.last(fine + self.coarse(fine))
