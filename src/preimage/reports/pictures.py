"""Arrays of pixels as pictures."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preimage.runtime.files import PathLike, writing

Pixels = NDArray[np.floating[Any]]


def as_picture(pixels: Pixels) -> Image.Image:
    """`[C, H, W]` in [0, 1]. Unless there are three channels, their mean is shown in grey."""
    shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    return Image.fromarray(np.rint(shown.clip(0, 1) * 255).astype(np.uint8))


def as_png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    as_picture(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def save_sheet(images: Pixels, path: PathLike) -> None:
    """Write `images [rows, columns, C, H, W]` as one PNG."""
    framed = np.pad(images, [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=0.3)
    rows, columns, channels, height, width = framed.shape
    sheet = framed.transpose(2, 0, 3, 1, 4).reshape(channels, rows * height, columns * width)
    with writing(path) as file:
        file.write(as_png(sheet.repeat(2, 1).repeat(2, 2)))
