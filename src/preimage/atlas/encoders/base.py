"""What images pass through before they meet the charts."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor


class Encoder(ABC):
    """Maps images to features, and a threat around an image to a ball or a box around those."""

    is_pixelwise: ClassVar[bool] = False
    """Whether each feature lies in [0, 1], and rises with one pixel's value alone."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The features of images `[N, C, H, W]`."""

    @property
    @abstractmethod
    def slope(self) -> float:
        """The most that an L2 distance grows by."""

    @abstractmethod
    def box(self, x: Tensor, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        """The centre and half-widths of a box around the features of an L∞ threat."""
