"""Arrays of images in the layouts and scales that people keep them in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preimage.data.pictures.depth import FULL_DEPTH_ABOVE, UnknownDepth, bits_for
from preimage.data.pictures.preparation import Picture
from preimage.errors import Error, require

Array = NDArray[Any]


@dataclass(frozen=True)
class LabelledImages:
    """A source's labels, and the means to load only those of its images that are wanted."""

    name: object
    labels: object
    count: int
    take: Callable[[Array], Array | list[Picture]]
    """The images at these ascending positions: an array on the source's own scale, or pictures."""
    peak: Callable[[], float] = float
    """The largest value of all the images, taken or not. 0 if it is not known."""
    classes: tuple[str, ...] | None = None
    """If the source names its classes, the labels are indices into these."""


def channels_first(images: Array, source: object) -> Array:
    """`[N, C, H, W]`, from that, from `[N, H, W, C]` or from `[N, H, W]`."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images.transpose(0, 3, 1, 2)
    raise Error(
        f"{source} must hold images as [N, H, W], [N, C, H, W] or [N, H, W, C], "
        f"with 1 or 3 channels, not {list(images.shape)}"
    )


def unflattened(pixels: Array, size: tuple[int, int] | None, source: object) -> Array:
    """`[N, C, H, W]`, from rows of pixels. `size` is tried first, and then a square."""
    values = pixels.shape[1]
    sides = [(math.isqrt(values // channels),) * 2 for channels in (1, 3)]
    shapes = [(c, *tried) for tried in ([size] if size else []) + sides for c in (1, 3)]
    fitting = [candidate for candidate in shapes if math.prod(candidate) == values]
    require(
        fitting, f"{source} has {values} pixel columns, which make no square image: give its size"
    )
    channels, height, width = fitting[0]

    def roughness(images: Array) -> float:
        return sum(np.abs(np.diff(images[:200].astype(np.float32), axis=a)).sum() for a in (2, 3))

    # Colours come plane by plane or pixel by pixel. The right reading has the smoother pictures.
    planes = pixels.reshape(-1, channels, height, width)
    mixed = pixels.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    return min(planes, mixed, key=roughness)


def unit_scale(
    images: Array, whole: LabelledImages, bits: int | None, is_training: bool
) -> tuple[NDArray[np.float32], int | None]:
    """Some of the images of `whole` in [0, 1], and their depth if it is known.

    Without `bits`, a training set shows its own depth. Other data must leave no doubt of it.
    """
    source = whole.name
    require(images.size, f"{source} holds no images")
    low, high = float(images.min()), float(images.max())
    require(low == low and high == high, f"the images of {source} contain NaN")
    is_deep = images.dtype.kind == "u" and images.itemsize == 2
    if images.dtype == np.uint8:
        white = 255
    elif images.dtype.kind == "b" or (
        images.dtype.kind == "f" and (images != images.round()).any()
    ):
        white = 1
    else:
        if len(images) < whole.count:
            high = max(high, whole.peak())
        if is_deep and not bits and is_training and high > 1:
            bits = bits_for(high)
        if is_deep and not bits and 255 < high <= FULL_DEPTH_ABOVE:
            raise UnknownDepth(source, high)
        white = 1 if high <= 1 else 2 ** (bits or (bits_for(high) if is_deep else 8)) - 1
    require(
        low >= 0 and high <= white,
        f"the pixel values of {source} run from {low:.4g} to {high:.5g}: they must lie in [0, 1], "
        f"or be whole numbers from 0 to {2 ** (bits or 8) - 1} (--bits gives another depth)",
    )
    return np.divide(images, white, dtype=np.float32, order="C"), bits
