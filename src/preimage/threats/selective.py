"""What the threats share whose worst changes lie in a few chosen pixels: L1, L0 and patches."""

from abc import abstractmethod

from torch import Tensor

from preimage.threats.base import Threat


class Selective(Threat):
    """An attack must choose its pixels, so it searches among projections and not along lines."""

    @abstractmethod
    def within(self, candidate: Tensor, x: Tensor, radii: Tensor) -> Tensor:
        """`project`, with a radius `[N]` of its own for each image."""
