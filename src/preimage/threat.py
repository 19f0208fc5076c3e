"""A threat: the changes that an attacker may make to an image, on pixels in [0, 1]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from preimage.errors import Error, require

NORMS = ("l2", "linf")


def parse_norm(text: str) -> str:
    norm = str(text).strip().lower().replace("∞", "inf")
    require(norm in NORMS, f"unknown norm {text!r}: use l2 or linf")
    return norm


@dataclass(frozen=True)
class Threat:
    norm: str
    radius: float

    @classmethod
    def parse(cls, threat: "str | Threat") -> "Threat":
        """Read `l2:1.58`, `linf:0.3` or `linf:8/255`."""
        if isinstance(threat, Threat):
            return threat
        norm, _, size = str(threat).partition(":")
        above, slash, below = size.partition("/")
        try:
            radius = float(above) / (float(below) if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise Error(
                f"cannot read the threat {threat!r}: write it as l2:1.58, linf:0.3 or linf:8/255"
            ) from None
        norm = parse_norm(norm)
        require(0 <= radius < math.inf, f"the radius of {threat!r} must be a number, 0 or more")
        require(
            norm == "l2" or radius < 1,
            f"{threat!r} allows any image at all, since pixels run from 0 to 1: "
            f"did you mean linf:{radius:g}/255?",
        )
        return cls(norm, radius)

    def __str__(self) -> str:
        levels = self.radius * 255
        if abs(levels - round(levels)) < 1e-9 and round(self.radius, 4) != self.radius:
            return f"{self.norm}:{round(levels)}/255"
        return f"{self.norm}:{self.radius:.10g}"

    def scaled(self, factor: float) -> "Threat":
        return Threat(self.norm, self.radius * factor)

    def unbounded(self, pixels: int) -> "Threat":
        """The threat in this norm that reaches every image."""
        return Threat(self.norm, math.sqrt(pixels) if self.norm == "l2" else 1.0)

    def size(self, change: Tensor) -> Tensor:
        """The norm `[N]` of each change `[N, ...]`."""
        flat = change.flatten(1)
        return flat.square().sum(1).sqrt() if self.norm == "l2" else flat.abs().amax(1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of size 1 that climbs `gradient [N, ...]` the most."""
        if self.norm == "linf":
            return gradient.sign()
        # Dividing by the largest entry first keeps a tiny gradient from underflowing.
        tiny = torch.finfo(gradient.dtype).tiny
        gradient = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp(min=tiny), gradient)
        return gradient / per_image(self.size(gradient).clamp(min=tiny), gradient)

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        """Bring `candidate` within the threat around `x`, and within [0, 1]."""
        candidate = candidate.clamp(0, 1)
        if self.norm == "linf":
            return candidate.clamp(x - self.radius, x + self.radius)
        change = candidate - x
        size = per_image(self.size(change), x)
        shrunk = x + change * (self.radius / size.clamp(min=1e-30))
        return torch.where(size > self.radius, shrunk.clamp(0, 1), candidate)

    def random_point(self, x: Tensor) -> Tensor:
        """A point drawn uniformly from the threat around each image, then clipped to [0, 1]."""
        if self.norm == "linf":
            return self.project(x + self.radius * (2 * torch.rand_like(x) - 1), x)
        length = torch.rand(len(x), device=x.device) ** (1 / math.prod(x.shape[1:]))
        direction = self.steepest(torch.randn_like(x))
        return self.project(x + self.radius * per_image(length, x) * direction, x)


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """`values [N]`, shaped to broadcast over `images [N, ...]`."""
    return values.view(-1, *[1] * (images.dim() - 1))
