"""Laying a transparent image on a background."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preimage.data.pictures.bound import LEVEL, Bound

# Halfway between two levels, of alpha and of grey.
_VISIBLE_ABOVE, _LIGHT_ABOVE = 32.5, 200.5


def flattened(image: Image.Image, rounded: bool, bound: Bound) -> list[Image.Image]:
    """On white, or on black if the image is all so light that it would vanish on white."""
    if image.mode not in ("P", "PA", "LA", "RGBA"):
        bound.drop()  # One colour is transparent, and the next is opaque.
    mode, image = "L" if Image.getmodebase(image.mode) == "L" else "RGB", image.convert("RGBA")
    mask = image.getchannel("A")
    alpha, grey = np.asarray(mask), np.asarray(image.convert("L"))
    visible = grey[alpha > _VISIBLE_ABOVE]
    is_light = visible.size > 0 and visible.min() > _LIGHT_ABOVE
    if bound.holds:
        _keep_background(alpha, grey, bound)
    image = image.convert(mode)
    channels = len(image.getbands())
    # A channel moves by no more than its own change plus that of alpha.
    bound.mix(np.c_[np.eye(channels), np.ones(channels)])
    bound.round(alpha.size * channels, LEVEL if rounded else 0)
    if rounded:
        flat = Image.new(mode, image.size, "black" if is_light else "white")
        flat.paste(image, mask=mask)
        return [flat]
    ground, cover = np.float32(0 if is_light else 255), alpha / np.float32(255)
    return [Image.fromarray(ground + cover * (np.asarray(band) - ground)) for band in image.split()]


def _keep_background(alpha: NDArray[np.uint8], grey: NDArray[np.uint8], bound: Bound) -> None:
    is_visible, is_light = alpha > _VISIBLE_ABOVE, grey > _LIGHT_ABOVE
    # How far each pixel is from either threshold. Its grey is rounded, and so may be nearer.
    by_alpha = abs(alpha - np.float32(_VISIBLE_ABOVE)) * LEVEL
    by_grey = (abs(grey - np.float32(_LIGHT_ABOVE)) - 0.51).clip(0) * LEVEL
    if (is_dark := is_visible & ~is_light).any():
        bound.branch(np.minimum(by_alpha, by_grey)[is_dark])
    elif is_visible.any():
        bound.branch(np.maximum(by_alpha * ~is_visible, by_grey * is_light).min())
        bound.branch(by_alpha[is_visible])
    else:
        bound.branch(by_alpha.min())
