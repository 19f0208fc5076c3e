"""Image files, decoded to the picture that a person sees."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from preimage.data.pictures import depth
from preimage.data.pictures.bound import LEVEL, Bound
from preimage.data.pictures.transparency import flattened
from preimage.errors import Error, first_line, require
from preimage.runtime.files import PathLike

Layers = list[Image.Image]
"""A picture on the scale 0 to 255: one image in mode L or RGB, or one in mode F a channel."""

MAX_PIXELS = 120_000_000
SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .pgm .ppm .pbm .pnm".split()
)
# Pillow cannot decode these. Listing them gets them named as unreadable, not skipped.
SUFFIXES |= {".heic", ".heif"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_LUMA = (0.299, 0.587, 0.114)


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Around all work on one image, so that any failure is an `Error` with its `name`."""
    try:
        yield
    except Error:
        raise
    except Image.DecompressionBombError:
        raise Error(f"{name} has over {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise Error(f"{name} is not an image in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow raises many types on a damaged file.
        raise Error(f"cannot read {name}: {first_line(error)}") from error


def open_image(
    path: PathLike, side: int | None = None, mode: str | None = None, bound: Bound | None = None
) -> Image.Image:
    """A large JPEG decodes several times as fast if only `side` pixels in `mode` are needed."""
    bound = bound or Bound()
    # Opening a named pipe would wait for ever.
    require(os.path.isfile(path) or not os.path.exists(path), f"{path} is not a regular file")
    with decoding(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            whole = image.size, image.mode
            if side:
                image.draft(mode, (side, side))
            if (image.size, image.mode) != whole:
                bound.drop()  # What is decoded is then no function of the file's pixels.
            if image.format == "PPM" and image.tile[0][0] != "raw":  # Scaled by its header.
                bound.round(image.width * image.height * len(image.getbands()))
            depth.note_wide_colour(image)
            image.load()
            image.getexif()
            return image


def as_seen(image: Image.Image, bits: int | None, rounded: bool, bound: Bound) -> Layers:
    """Upright and opaque. `bits` is the depth of a deep image that does not state its own."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if (samples := depth.deep_samples(image)) is not None:
        image = _scaled(image, samples, bits, rounded, bound)
        image.getexif()[ExifTags.Base.Orientation] = orientation
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        return flattened(image, rounded, bound)
    if image.mode in ("L", "RGB", "F"):
        return [image]
    if image.mode not in ("1", "P"):
        bound.drop()  # CMYK, Lab and their like.
    return [image.convert("L" if image.mode == "1" else "RGB")]


def _scaled(
    image: Image.Image, samples: depth.Samples, bits: int | None, rounded: bool, bound: Bound
) -> Image.Image:
    name = getattr(image, "filename", "") or "the image"
    low, high = float(samples.min()), float(samples.max())
    bits = depth.stated_bits(image, samples, bound) or bits
    if image.mode == "F" and high <= 1:
        require(not (bits and high > 0), f"{name} runs from 0 to 1, where {bits} bits are expected")
        white = 1
    elif bits:
        white = 2**bits - 1
    else:
        bound.is_depth_assumed, white = True, 65535
        if high <= depth.FULL_DEPTH_ABOVE:
            raise depth.UnknownDepth(name, high)
        bound.branch((samples - float(depth.FULL_DEPTH_ABOVE)).clip(0) / white)
    require(
        low >= 0 and high <= white,
        f"{name} has pixel values from {low:g} to {high:g}, where 0 to {white} are expected",
    )
    levels = samples.astype(np.float32) * (255 / white)
    if samples.ndim == 2:
        bound.round(samples.size, LEVEL if rounded else 0)
        return Image.fromarray(np.rint(levels).astype(np.uint8) if rounded else levels)
    # Pillow has colour only in 8 bits, and takes a value's high byte.
    bound.scale(257 / 256)
    bound.round(image.width * image.height * len(image.getbands()))
    if white == 65535:
        return image
    pixels = np.array(image)
    pixels[..., :3] = np.rint(levels)
    return Image.fromarray(pixels)


def as_grey(layers: Layers, rounded: bool, bound: Bound) -> Layers:
    first = layers[0]
    if len(layers) == 1 and first.mode != "RGB":
        return layers
    # Pillow's whole-number weights are within 0.01% of these.
    bound.mix([np.multiply(_LUMA, 1.0001)])
    bound.round(first.width * first.height, LEVEL if rounded else 0)
    if first.mode == "RGB":
        return [first.convert("L" if rounded else "F")]
    grey = sum(
        weight * np.asarray(layer, float) for weight, layer in zip(_LUMA, layers, strict=True)
    )
    return [Image.fromarray(np.float32(grey))]


def as_floats(layers: Layers) -> Layers:
    return layers if layers[0].mode == "F" else [band.convert("F") for band in layers[0].split()]
