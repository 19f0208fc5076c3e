"""What images pass through before they meet the charts."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from torch import Tensor

from preimage.threats import Threat


class Encoder(ABC):
    """Maps images to features, and a threat around an image to a ball or a box around those.

    An encoder with weights is also an `nn.Module`.
    """

    kind: ClassVar[str]
    """Its name in a model file."""
    is_pixelwise: ClassVar[bool] = False
    """Whether each feature lies in [0, 1], and rises with one pixel's value alone."""
    carries: ClassVar[tuple[type[Threat], ...]] = ()
    """The threats that it maps to a ball or a box. A pixelwise encoder carries every threat."""
    slope: float
    """The most that an L2 distance grows by, if it carries L2."""
    rounding = 0.0
    """The most that rounding moves the features of an image, in L2."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The features of images `[N, C, H, W]`: `[N, D]`, or images again if it is pixelwise."""

    def box(self, x: Tensor, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        """The centre and half-widths of a box around the features, if it carries L∞."""
        raise NotImplementedError

    @abstractmethod
    def images(self, features: Tensor, labels: Tensor, start: Tensor | None) -> Tensor:
        """Images `[N, C, H, W]` that stand for `features` of the classes `labels [N]`.

        Where many would do, it takes those near the images `start`.
        """

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its settings, ready for JSON, and its tensors."""

    @classmethod
    @abstractmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """From what `stored` gave."""
