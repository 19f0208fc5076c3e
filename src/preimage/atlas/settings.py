"""The size of an atlas and the length of its training."""

from dataclasses import dataclass

from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.errors import require


@dataclass(frozen=True)
class AtlasSettings:
    """What is left as None is chosen from the data."""

    charts: int | None = None
    """In each class."""
    rank: int | None = None
    """The latents of each chart. 0 makes each chart a point."""
    dimensions: int | None = None
    """Of the basis that all charts share."""
    curve: tuple[float, float] | None = None
    """Where the tone curve leaves 0, and where it reaches 1."""
    epochs: float | None = None
    warp: float | None = None
    """Strength of the random warps; 1 suits handwriting."""
    clean_weight: float | None = None
    """More gives up proved accuracy for clean accuracy."""
    scale: float | None = None
    """Multiplies the widths of an encoder's network. Its cost grows with the square."""
    sigma: float | None = None
    """Of the noise that smooths a pretrained encoder."""

    def __post_init__(self) -> None:
        for name, least in [("charts", 1), ("rank", 0), ("dimensions", 1)]:
            value = getattr(self, name)
            is_valid = value is None or (isinstance(value, int) and value >= least)
            require(is_valid, f"{name} must be a whole number, {least} or more")
        for name in ("epochs", "warp", "clean_weight"):
            require(0 <= (getattr(self, name) or 0) < 1e6, f"{name} must be 0 or more")
        require(self.scale is None or 0 < self.scale <= 8, "scale must be above 0, and at most 8")
        require(self.sigma is None or 0 < self.sigma < 1e3, "sigma must be above 0")
        ToneCurve(*self.curve or ())
