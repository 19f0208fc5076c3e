"""What an image processor of transformers does, found by trying it.

Each family of models reads its configuration in its own way, so only the results are trusted.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preimage.data.pictures.preparation import Preparation
from preimage.errors import Error, require

Array = NDArray[Any]

_USUAL_CROP = 0.875
_TOLERANCE = 2 / 255


def colour_map(processor: Any, channels: int) -> tuple[Array, Array]:
    """The `mix [C, C]` and `offset [C]` that take a pixel p in [0, 1] to `p @ mix + offset`."""
    colours = 255 * np.eye(channels + 1, channels, -1)
    plain = [_process(processor, np.broadcast_to(colour, (8, 8, channels))) for colour in colours]
    black, *pure = (image[len(image) // 2, image.shape[1] // 2] for image in plain)
    return np.array(pure) - black, black


def preparation_of(processor: Any, mix: Array, offset: Array) -> Preparation:
    """The resize and crop that give the processor's own result on a picture of noise."""
    noise = np.random.default_rng(0).integers(256, size=(61, 83, len(mix)))
    wanted = (_process(processor, noise) - offset) @ np.linalg.inv(mix)
    height, width, channels = wanted.shape
    size, share = processor.size, getattr(processor, "crop_pct", None) or _USUAL_CROP
    side = size.get("shortest_edge") or height
    both = size.get("height") or height, size.get("width") or width
    widened = int(both[0] / share), int(both[1] / share)
    resample = Image.Resampling(processor.resample).name.lower()
    for resize in (both, side, int(side / share), widened):
        with suppress(Error):
            guess = Preparation((channels, height, width), resize=resize, resample=resample)
            if np.abs(guess(_picture(noise))[0].transpose(1, 2, 0) - wanted).mean() < _TOLERANCE:
                return guess
    raise Error(f"its {type(processor).__name__} does more than resize, crop and normalise")


def _picture(levels: Array) -> Image.Image:
    return Image.fromarray(levels.astype(np.uint8).squeeze())


def _process(processor: Any, levels: Array) -> Array:
    """`[H, W, C]`, from and to."""
    pixels = np.asarray(processor(_picture(levels))["pixel_values"][0], np.float64)
    require(pixels.ndim == 3, "its processor does not give one image for each picture")
    return pixels.transpose(1, 2, 0)
