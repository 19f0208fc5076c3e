"""What the threats share that let a few pixels, with all their channels, take any values."""

import math
from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from preimage.errors import require
from preimage.threats.selective import Selective


class Sparse(Selective):
    order, is_sparse = 0, True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.radius.is_integer(),
            f"{self.norm} counts whole pixels, so it cannot be {self.radius:g}",
        )

    def scaled(self, factor: float) -> Self:
        return type(self)(math.floor(self.radius * factor))

    def unbounded(self, pixels: int) -> Self:
        return type(self)(pixels)

    @abstractmethod
    def support(self, gains: Tensor) -> Tensor:
        """bool: the pixels that may change together and have the most of `gains [N, 1, H, W]`."""

    def random_support(self, x: Tensor) -> Tensor:
        return self.support(torch.rand_like(x[:, :1]))

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        change = gradient.sign() if at is None else (gradient > 0).to(at) - at
        change = change * (gradient != 0)
        return change * self.support((gradient * change).sum(1, True)) / max(self.radius, 1)

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        clipped = candidate.clamp(0, 1)
        # How much nearer to the candidate each pixel comes by changing, in squared distance.
        gains = (clipped - x) * (2 * candidate - clipped - x)
        return clipped.where(self.support(gains.sum(1, True)), x)

    def within(self, candidate: Tensor, x: Tensor, radii: Tensor) -> Tensor:
        points = torch.empty_like(x)
        for radius in (radii := radii.floor()).unique().tolist():
            rows = radii == radius
            points[rows] = type(self)(radius).project(candidate[rows], x[rows])
        return points

    def random_point(self, x: Tensor) -> Tensor:
        return torch.rand_like(x).where(self.random_support(x), x)

    def random_edge(self, x: Tensor) -> Tensor:
        return torch.rand_like(x).round().where(self.random_support(x), x)
