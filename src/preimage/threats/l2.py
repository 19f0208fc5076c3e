"""A change of bounded Euclidean length."""

import math

import torch
from torch import Tensor

from preimage.threats.base import Threat, per_image


def unit(vectors: Tensor) -> Tensor:
    """Each of `vectors [N, ...]` at length 1, or 0 if it is 0."""
    # Dividing by the largest entry first keeps a tiny vector from underflowing.
    tiny = torch.finfo(vectors.dtype).tiny
    vectors = vectors / per_image(vectors.flatten(1).abs().amax(1).clamp(min=tiny), vectors)
    return vectors / per_image(vectors.flatten(1).norm(dim=1).clamp(min=tiny), vectors)


class L2(Threat):
    norm, label, library_name, order = "l2", "L2", "L2", 2

    def unbounded(self, pixels: int) -> "L2":
        return L2(math.sqrt(pixels))

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).square().sum(1).sqrt()

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        # None of the step is spent on pushing a pixel out of [0, 1].
        return unit(gradient if at is None else gradient * (at != (gradient > 0)))

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        candidate = candidate.clamp(0, 1)
        change = candidate - x
        size = per_image(self.size(change), x)
        shrunk = x + change * (self.radius / size.clamp(min=1e-30))
        return torch.where(size > self.radius, shrunk.clamp(0, 1), candidate)

    def project_exactly(self, candidate: Tensor, x: Tensor) -> Tensor:
        # Room for the rounding of the length, and of each pixel.
        room = torch.finfo(x.dtype).eps * (64 * self.radius + math.sqrt(x.shape[1:].numel()))
        return L2(max(self.radius - room, 0)).project(candidate, x)

    def random_point(self, x: Tensor) -> Tensor:
        length = torch.rand(len(x), device=x.device) ** (1 / x.shape[1:].numel())
        return self.project(x + self.radius * per_image(length, x) * unit(torch.randn_like(x)), x)
