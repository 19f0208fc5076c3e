"""A rotation and then a shift."""

from dataclasses import dataclass

from preimage.errors import require
from preimage.threats.rotate import Rotate
from preimage.threats.shift import Shift
from preimage.threats.spatial import Spatial


@dataclass(frozen=True)
class RotateShift(Spatial):
    """The radius is the angle. A shift counts as the same share of it as it is of `shift`."""

    shift: float = 0.0
    norm, label = "rotate+shift", "rotation and shift"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shift", Shift(self.shift).radius)
        require(
            bool(self.radius) == bool(self.shift),
            "a rotation with a shift needs both above 0, as in rotate:30+shift:3",
        )

    def __str__(self) -> str:
        return f"{Rotate(self.radius)}+{Shift(self.shift)}"

    @property
    def unit(self) -> tuple[float, float, float]:
        return 1, self.shift / (self.radius or 1), self.shift / (self.radius or 1)

    def scaled(self, factor: float) -> "RotateShift":
        return RotateShift(self.radius * factor, self.shift * factor)

    def unbounded(self, pixels: int) -> "RotateShift":
        return RotateShift(180, pixels)
