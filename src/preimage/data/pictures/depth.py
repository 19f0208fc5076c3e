"""Which value is white, in images of more than 8 bits."""

import re
import struct
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from preimage.data.pictures.bound import Bound
from preimage.errors import Error

Samples = NDArray[Any]

USUAL_BITS = (8, 10, 12, 14, 16)
FULL_DEPTH_ABOVE = 2**14 - 1
"""A value above this can only be on the scale of 16 bits."""
_WIDE_COLOUR = "preimage.rawmode"
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnknownDepth(Error):
    """The values of an image do not tell how many bits it uses."""

    def __init__(self, what: object, peak: float) -> None:
        super().__init__(
            f"cannot tell how many bits {what} uses, since its values only reach {peak:g}: "
            "give --bits (in Python, bits=), or save it in 8 bits"
        )


def bits_for(peak: float) -> int:
    """The least usual depth that holds a data set's largest value."""
    return next((bits for bits in USUAL_BITS if peak < 2**bits), USUAL_BITS[-1])


def note_wide_colour(image: Image.Image) -> None:
    """Pillow keeps only the high bytes of 16-bit colour, and forgets that once it has loaded."""
    for *_, arguments in getattr(image, "tile", ())[:1]:
        rawmode = str(arguments[0] if isinstance(arguments, tuple) else arguments)
        if re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", rawmode):
            image.info[_WIDE_COLOUR] = rawmode


def deep_samples(image: Image.Image) -> Samples | None:
    """The values `[H, W]` or `[H, W, 3]`, without alpha, if they are stored in over 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)
    if not (rawmode := image.info.get(_WIDE_COLOUR)):
        return None
    # Decoding in the other byte order gives the low bytes.
    is_grey = rawmode.startswith("LA")
    swapped = "RGBA" if is_grey else rawmode[:-1] + _SWAPPED[rawmode[-1]]
    again: Any
    with Image.open(image.filename, formats=[image.format]) as again:  # type: ignore[attr-defined, list-item]
        again.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if type(tile.args) is tuple else swapped)
            for tile in again.tile
        ]
        low = np.asarray(again)[..., [1, 1, 1] if is_grey else [0, 1, 2]]
    return np.asarray(image)[..., :3].astype(np.uint16) << 8 | low


def stated_bits(image: Image.Image, samples: Samples, bound: Bound) -> int | None:
    """The depth that the file's metadata gives."""
    if image.format == "PPM" and image.mode != "F":  # Pillow scales these by their header.
        return 16
    if tags := getattr(image, "tag_v2", None):
        if (bits := int(np.max(tags.get(ExifTags.Base.BitsPerSample, 16)))) < 16:
            return bits
        white = int(np.max(tags.get(ExifTags.Base.MaxSampleValue, 0)))
        # Some writers put the image's own largest value there, which is no depth.
        return next((bits for bits in range(8, 16) if white == 2**bits - 1), None)
    if image.format != "PNG" or not (bits := _significant_bits(getattr(image, "filename", ""))):
        return None
    # The standard has such values scaled up to 16 bits, but some writers leave them as they are.
    white, shift = 2**bits - 1, 16 - bits
    if not shift:
        return 16
    if samples.max() > white:
        bound.branch((samples - float(white)).clip(0) / 65535)
        return 16
    bound.drop()
    top = samples >> shift
    is_scaled = (samples == top << shift) | (abs(samples - top * (65535 / white)) <= 1)
    return 16 if is_scaled.all() else bits


def _significant_bits(path: str) -> int:
    """From a PNG's sBIT chunk, which Pillow skips. 0 if there is none."""
    if not path:
        return 0
    with open(path, "rb") as file:
        file.seek(8)
        while (chunk := struct.unpack(">I4s", file.read(8)))[1] != b"IDAT":
            if chunk[1] == b"sBIT":
                return min(file.read(1)[0], 16)
            file.seek(chunk[0] + 4, 1)
    return 0
