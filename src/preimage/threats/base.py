"""A threat: the changes that an attacker may make to an image, on pixels in [0, 1]."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar, Self

import torch
from torch import Tensor

from preimage.errors import Error, require

_KINDS: dict[str, type["Threat"]] = {}


@dataclass(frozen=True)
class Threat(ABC):
    """Each kind of threat is a subclass. `Threat.parse("l2:1.58")` makes one from text."""

    radius: float

    norm: ClassVar[str]
    """What stands before the colon."""
    label: ClassVar[str]
    """For people to read."""
    library_name: ClassVar[str | None] = None
    """What Foolbox and AutoAttack call it, if they have it."""
    is_box: ClassVar[bool] = False
    """Whether each pixel may move by the radius, whatever the others do."""
    is_sparse: ClassVar[bool] = False
    """Whether the radius counts pixels, each of which may take any value."""
    is_spatial: ClassVar[bool] = False
    """Whether the image moves as a whole. Then there is no size, steepest step or projection."""
    order: ClassVar[float | None] = None
    """The p of the norm, if it is one; 0 for a sparse threat."""

    def __init_subclass__(cls) -> None:
        if "norm" in vars(cls):
            _KINDS[cls.norm] = cls

    def __post_init__(self) -> None:
        require(
            isinstance(self.radius, Real) and 0 <= self.radius < math.inf,
            f"the radius of a threat must be a number, 0 or more, not {self.radius!r}",
        )
        object.__setattr__(self, "radius", float(self.radius))

    @staticmethod
    def kind(norm: str) -> type["Threat"]:
        """The class for a norm such as `l2` or `L∞`. Raises `Error` for an unknown one."""
        name = str(norm).strip().lower().replace("∞", "inf")
        require(name in _KINDS, f"unknown norm {norm!r}: use one of {', '.join(_KINDS)}")
        return _KINDS[name]

    @staticmethod
    def parse(threat: "str | Threat") -> "Threat":
        """Read `l2:1.58`, `linf:8/255` or `rotate:30+shift:3`. Raises `Error` if it cannot."""
        if isinstance(threat, Threat):
            return threat
        if len(texts := re.split(r"\+(?=\s*[a-zA-Z])", str(threat))) > 1:
            parts = sorted(map(Threat.parse, texts), key=lambda part: part.norm)
            name = "+".join(part.norm for part in parts)
            require(name in _KINDS, f"cannot read {threat!r}: only rotate and shift can be joined")
            return _KINDS[name](*(part.radius for part in parts))
        norm, _, size = str(threat).partition(":")
        above, slash, below = size.partition("/")
        try:
            radius = float(above) / (float(below) if slash else 1)
        except (ValueError, ZeroDivisionError):
            raise Error(
                f"cannot read the threat {threat!r}: write it as l2:1.58, linf:0.3 or linf:8/255"
            ) from None
        return Threat.kind(norm)(radius)

    def __str__(self) -> str:
        """Text that parses to exactly this threat."""
        levels = round(self.radius * 255)
        if levels / 255 == self.radius != round(self.radius, 4):
            return f"{self.norm}:{levels}/255"
        return f"{self.norm}:{self.radius!r}".removesuffix(".0")

    def scaled(self, factor: float) -> Self:
        return replace(self, radius=self.radius * factor)

    @abstractmethod
    def unbounded(self, pixels: int) -> Self:
        """The threat of this kind that reaches every image of that many values."""

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """The norm `[N]` of each change `[N, ...]`."""

    @abstractmethod
    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        """The step of size 1 that climbs `gradient [N, ...]` the most, from the images `at`.

        Where pixels run out of room, it is the best step of the full radius, over the radius.
        """

    @abstractmethod
    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        """Bring `candidate` within the threat around `x`, and within [0, 1]."""

    def project_exactly(self, candidate: Tensor, x: Tensor) -> Tensor:
        """`project`, with a result that not even a rounding error puts past the radius."""
        return self.project(candidate, x)

    @abstractmethod
    def random_point(self, x: Tensor) -> Tensor:
        """A point drawn uniformly from the threat around each image, then clipped to [0, 1]."""

    def random_edge(self, x: Tensor) -> Tensor:
        """A random point on the edge of the threat around each image: in L∞, a corner."""
        return self.project(x + self.radius * self.steepest(torch.randn_like(x)), x)


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """`values [N]`, shaped to broadcast over `images [N, ...]`."""
    return values.view(-1, *[1] * (images.dim() - 1))
