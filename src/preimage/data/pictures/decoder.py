"""Image files, decoded to the picture that a person sees."""

import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from preimage.errors import Error, first_line
from preimage.runtime.files import PathLike

MAX_PIXELS = 120_000_000
SUFFIXES = frozenset(
    ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .avif .pgm .ppm .pbm .pnm".split()
)
# Pillow cannot decode these. Listing them gets them named as unreadable, not skipped.
SUFFIXES |= {".heic", ".heif"}
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def open_image(path: PathLike, side: int = 400, mode: str | None = None) -> Image.Image:
    """A large JPEG decodes several times as fast if only `side` pixels in `mode` are needed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                image.draft(mode, (side, side))
                image.load()
                image.getexif()
                return image
    except Image.DecompressionBombError:
        raise Error(f"{path} has over {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise Error(f"{path} is not an image in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many types on a damaged file.
        raise Error(f"cannot read {path}: {first_line(error)}") from error


def as_seen(image: Image.Image, mode: str) -> Image.Image:
    """Upright, opaque and in 8 bits, in `mode` L or RGB."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = _flatten(image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image, dtype=np.float32)
    low, high = values.min(), values.max()
    # Pillow makes modes I and F from 8-bit arrays too, so only their values tell their scale.
    scales = {"F": (1, 255), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((scale for scale in scales if high <= scale), None)
    if white is None or not low >= 0:
        raise Error(f"an image has pixel values from {low:g} to {high:g}, on no known scale")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _flatten(image: Image.Image) -> Image.Image:
    """Lay the image on white, or on black if it is all so light that it would vanish on white."""
    alpha = image.getchannel("A")
    visible = np.asarray(image.convert("L"))[np.asarray(alpha) > 32]
    is_light = visible.size > 0 and visible.min() > 200
    flat = Image.new("RGB", image.size, "black" if is_light else "white")
    flat.paste(image, mask=alpha)
    return flat
