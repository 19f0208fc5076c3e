"""What the threats share that move the whole image.

A pose is an angle in degrees, anticlockwise about the centre, and then a shift in pixels to the
right and one down. An image does not show its pose, so attacks propose poses and not pixels.
"""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from preimage.errors import Error
from preimage.threats.base import Threat, per_image


def warp(x: Tensor, poses: Tensor) -> Tensor:
    """Images `[N, C, H, W]` in their `poses [N, 3]`: bilinear, with zeros coming in."""
    (height, width), poses = x.shape[2:], poses.to(x)
    angle, right, down = poses[:, :, None, None].unbind(1)
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    columns = torch.arange(width).to(x) - (width - 1) / 2 - right
    rows = torch.arange(height).to(x)[:, None] - (height - 1) / 2 - down
    sources = (
        (cos * columns - sin * rows) * (2 / width),
        (sin * columns + cos * rows) * (2 / height),
    )
    moved = functional.grid_sample(x, torch.stack(sources, -1), align_corners=False).clamp(0, 1)
    return moved.where(per_image(poses.any(1), x), x)


class Spatial(Threat):
    is_spatial = True

    @property
    @abstractmethod
    def unit(self) -> tuple[float, float, float]:
        """How far each part of a pose may go, either way, for a radius of 1."""

    def moved(self, x: Tensor, shares: Tensor) -> Tensor:
        """The images in the poses at `shares [N, 3]` of the limits, which are cut to [−1, 1]."""
        limits = x.new_tensor([self.radius * part for part in self.unit])
        return warp(x, shares.to(x).clamp(-1, 1) * limits)

    def distance(self, shares: Tensor) -> Tensor:
        """`[N]`: the least radius that holds each of those poses."""
        is_free = torch.tensor(self.unit) > 0
        return self.radius * shares.cpu().double()[:, is_free].abs().amax(1).clamp(max=1)

    def random_point(self, x: Tensor) -> Tensor:
        return self.moved(x, 2 * torch.rand(len(x), 3) - 1)

    def random_edge(self, x: Tensor) -> Tensor:
        return self.moved(x, torch.randn(len(x), 3).sign())

    def size(self, change: Tensor) -> Tensor:
        raise self._refusal()

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        raise self._refusal()

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        raise self._refusal()

    def _refusal(self) -> Error:
        return Error(f"{self} moves the whole image, not single pixels: use attacks.spatial")
