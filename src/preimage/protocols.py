"""What a model may offer beyond `forward`. Anyone's model can implement these; none is required."""

from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class Certifies(Protocol):
    """A model that proves its predictions. If it has `proves(threat)`, that is asked first."""

    def certify(self, x: Tensor, threat: str) -> Tensor:
        """bool `[N]`: no change within `threat` alters the prediction, right or wrong."""


@runtime_checkable
class Rejects(Protocol):
    """A model with a detector. An attack counts only if it is both wrong and not rejected."""

    def rejects(self, x: Tensor) -> Tensor:
        """bool `[N]`."""


@runtime_checkable
class HasSurrogate(Protocol):
    """A module that names its own stand-in for the backward pass."""

    def surrogate(self, x: Tensor) -> Tensor:
        """A differentiable approximation of `forward`."""


class Found(Protocol):
    """The closest generated images: k is the number of classes, or 1 without a class input."""

    @property
    def latents(self) -> Tensor:
        """`[N, k, d]`."""

    @property
    def images(self) -> Tensor:
        """`[N, k, C, H, W]`."""


@runtime_checkable
class Inverts(Protocol):
    """A model that projects its input onto a generator's images."""

    def invert(self, x: Tensor) -> Found: ...


@runtime_checkable
class Generates(Inverts, Protocol):
    """An inverting model whose generator can be called."""

    def decode(self, latents: Tensor, labels: Tensor) -> Tensor:
        """`[M, C, H, W]`, differentiable in `latents [M, d]`."""
