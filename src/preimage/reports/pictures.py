"""Arrays of pixels as pictures."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from preimage.runtime.file_kinds import PICTURE_MARK, has_picture_mark
from preimage.runtime.files import PathLike, writing

Pixels = NDArray[np.floating[Any]]

_FRAME = 0.3


def as_picture(pixels: Pixels) -> Image.Image:
    """`[C, H, W]` in [0, 1]. Unless there are three channels, their mean is shown in grey."""
    shown = pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels.mean(0)
    return Image.fromarray(np.rint(shown.clip(0, 1) * 255).astype(np.uint8))


def as_png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    as_picture(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def is_sheet(path: Path) -> bool:
    """By the mark; or, as version 0.1 drew them, by the frame and the doubled pixels."""
    if has_picture_mark(path):
        return True
    with Image.open(path, formats=["PNG"]) as picture:
        levels = np.asarray(picture)
    frame = np.concatenate([levels[0], levels[-1], levels[:, 0], levels[:, -1]])
    is_doubled = np.array_equal(levels, levels[::2, ::2].repeat(2, 0).repeat(2, 1))
    return is_doubled and (abs(frame - 255 * _FRAME) < 1).all() and np.ptp(levels) > 0


def save_sheet(images: Pixels, path: PathLike) -> None:
    """Write `images [rows, columns, C, H, W]` as one PNG."""
    framed = np.pad(images, [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=_FRAME)
    rows, columns, channels, height, width = framed.shape
    sheet = framed.transpose(2, 0, 3, 1, 4).reshape(channels, rows * height, columns * width)
    text = PngInfo()
    text.add_text("Software", PICTURE_MARK)
    with writing(path, is_sheet) as file:
        as_picture(sheet.repeat(2, 1).repeat(2, 2)).save(file, "PNG", pnginfo=text)
