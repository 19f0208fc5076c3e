"""The tone curve that every pixel passes through before it meets the charts."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import Tensor

from preimage.atlas.encoders.base import Encoder
from preimage.errors import require


@dataclass(frozen=True)
class ToneCurve(Encoder):
    """0 up to `low`, 1 from `high`, and a straight line between them."""

    low: float = 0.0
    high: float = 1.0
    kind, is_pixelwise = "pixels", True

    def __post_init__(self) -> None:
        require(
            self.low >= 0 and self.low + 0.01 <= self.high <= 1,
            f"a tone curve must rise over 0.01 or more within [0, 1], not {self.low}, {self.high}",
        )

    @property
    def slope(self) -> float:  # type: ignore[override]
        return 1 / (self.high - self.low)

    def __call__(self, x: Tensor) -> Tensor:
        return x if self.slope == 1 else ((x - self.low) * self.slope).clamp(0, 1)

    def box(self, x: Tensor, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        low, high = self((x - radius).clamp(min=0)), self((x + radius).clamp(max=1))
        return (low + high) / 2, (high - low) / 2

    def images(self, features: Tensor, labels: Tensor, start: Tensor | None) -> Tensor:
        return features

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return asdict(self), {}

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(**settings)
