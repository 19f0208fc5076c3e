"""A rotation by up to a number of degrees, either way."""

from preimage.threats.spatial import Spatial


class Rotate(Spatial):
    norm, label = "rotate", "rotation"

    @property
    def unit(self) -> tuple[float, float, float]:
        return 1, 0, 0

    def unbounded(self, pixels: int) -> "Rotate":
        return Rotate(180)
