"""A change of bounded size in every pixel."""

import torch
from torch import Tensor

from preimage.errors import require
from preimage.threats.base import Threat

# The largest radius, which stands for "any image".
_ALMOST_ONE = 1 - 2.0**-53


class Linf(Threat):
    norm, label, library_name, is_box, order = "linf", "L∞", "Linf", True, torch.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.radius < 1,
            f"linf:{self.radius:g} allows any image at all, since pixels run from 0 to 1: "
            f"did you mean linf:{self.radius:g}/255?",
        )

    def scaled(self, factor: float) -> "Linf":
        return Linf(min(self.radius * factor, _ALMOST_ONE))

    def unbounded(self, pixels: int) -> "Linf":
        return Linf(_ALMOST_ONE)

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().amax(1)

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        return gradient.sign()

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        return candidate.clamp(0, 1).clamp_(x - self.radius, x + self.radius)

    def project_exactly(self, candidate: Tensor, x: Tensor) -> Tensor:
        radius = torch.tensor(self.radius, dtype=x.dtype)
        if float(radius) > self.radius:
            radius = radius.nextafter(0 * radius)
        point = Linf(float(radius)).project(candidate, x)
        # Rounding may have moved x ± radius outwards, by less than the gap to the next number.
        return point.where((point - x).abs() < radius, point.nextafter(x))

    def random_point(self, x: Tensor) -> Tensor:
        return self.project(x + self.radius * (2 * torch.rand_like(x) - 1), x)
