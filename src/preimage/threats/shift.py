"""A shift by up to a number of pixels along each axis, either way."""

from preimage.threats.spatial import Spatial


class Shift(Spatial):
    norm, label = "shift", "shift"

    @property
    def unit(self) -> tuple[float, float, float]:
        return 0, 1, 1

    def unbounded(self, pixels: int) -> "Shift":
        return Shift(pixels)
