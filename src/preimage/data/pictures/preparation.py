"""Turning a person's images into a model's input. Needs NumPy and Pillow, but not PyTorch."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preimage.data.pictures import decoder
from preimage.data.pictures.bound import Bound
from preimage.data.pictures.digits import as_mnist_digit
from preimage.data.pictures.resize import FILTERS, resized
from preimage.errors import Error, require
from preimage.runtime.files import PathLike

Picture = Image.Image | PathLike

_LEAST_DECODED_SIDE = 240
KEPT_PIXELS = 64 * 64
REDUCED_PIXELS = 32 * 32


@dataclass(frozen=True)
class Preparation:
    """How images become a model's input. A model stores this, and applies it at prediction.

    The defaults are those of model files of format 1, which store only the first two fields.
    """

    shape: tuple[int, int, int]
    """Channels, height and width."""
    digits: bool = False
    """Find the ink, make it light on black, and centre it, as was done for MNIST."""
    rounded: bool = True
    """Round to 8 bits after each step, as Pillow does. A proof pays for each rounding."""
    resize: int | tuple[int, int] | None = None
    """Resize the shorter side to this, or the image to this height and width, then crop the centre.
    None resizes straight to `shape`, and decodes a large JPEG at a reduced size."""
    resample: str = "bicubic"
    """Pillow's filter: nearest, box, bilinear, hamming, bicubic or lanczos."""
    bits: int | None = None
    """How many bits are used by 16-bit and 32-bit images whose metadata does not say."""

    def __post_init__(self) -> None:
        for name in ("shape", "resize"):
            if not isinstance(value := getattr(self, name), int | None):
                object.__setattr__(self, name, tuple(value))  # JSON gives a list.
        require(
            len(self.shape) == 3 and all(type(size) is int and size > 0 for size in self.shape),
            f"an image shape is three positive whole numbers (C, H, W), not {self.shape}",
        )
        require(not self.digits or self.shape[0] == 1, "digit preparation gives grey images only")
        require(not (self.digits and self.resize), "digit preparation does its own cropping")
        if self.resize is not None:
            least = self.shape[1:] if isinstance(self.resize, tuple) else min(self.shape[1:])
            require(
                np.shape(self.resize) == np.shape(least) and np.all(np.array(self.resize) >= least),
                f"images that are resized to {self.resize} cannot be cropped to {self.shape[1:]}",
            )
        require(
            self.resample in FILTERS, f"unknown filter {self.resample!r}: use {', '.join(FILTERS)}"
        )
        require(self.bits in (None, *range(1, 33)), f"bits must be from 1 to 32, not {self.bits}")

    @classmethod
    def suited_to(
        cls, shape: tuple[int, int, int], size: tuple[int, int] | None = None, digits: bool = False
    ) -> "Preparation":
        """The preparation of a new model, which works in float with a filter of L∞ norm 1.

        Args:
            shape: The typical channels, height and width of the images.
            size: The model's height and width. By default, small enough to learn.
            digits: Find and centre the ink.
        """
        channels, height, width = shape
        if digits:
            channels, size = 1, size or (28, 28)
        if size is None and height * width > KEPT_PIXELS:
            scale = (REDUCED_PIXELS / (height * width)) ** 0.5
            size = (max(1, round(height * scale)), max(1, round(width * scale)))
        return cls((channels, *(size or (height, width))), digits, False, resample="bilinear")

    def __call__(self, images: Picture | Iterable[Picture]) -> NDArray[np.float32]:
        """Prepare images.

        Args:
            images: A PIL image or an image file, or several.

        Returns:
            `[N, C, H, W]` in [0, 1].

        Raises:
            Error: An image cannot be read, or its depth is unknown.
        """
        is_single = isinstance(images, Image.Image | str | os.PathLike)
        return self.stack(map(self.pixels, [images] if is_single else images))  # type: ignore[arg-type]

    def stack(self, pixels: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
        return np.array(list(pixels), dtype=np.float32).reshape(-1, *self.shape)

    def pixels(self, image: Picture, bound: Bound | None = None) -> NDArray[np.float32]:
        """One image as `[C, H, W]` in [0, 1]. Each step is added to `bound`."""
        bound, name = bound or Bound(), "the image"
        if isinstance(image, str | os.PathLike):
            side = None if self.resize else max(_LEAST_DECODED_SIDE, 2 * max(self.shape[1:]))
            # A JPEG's own grey is quicker to decode, but it is not the grey of its pixels.
            mode = "L" if self.shape[0] == 1 and self.rounded else None
            name, image = str(image), decoder.open_image(image, side, mode, bound)
        if not isinstance(image, Image.Image):
            raise Error(f"expected a PIL image or a file, not {type(image).__name__}")
        with decoder.decoding(name):
            return self._fitted(decoder.as_seen(image, self.bits, self.rounded, bound), bound)

    def refitted(self, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
        """`pixels`, for an image that is already an array `[C, H, W]` in [0, 1]."""
        levels = pixels * np.float32(255)
        layers = list(
            map(Image.fromarray, np.rint(levels).astype(np.uint8) if self.rounded else levels)
        )
        if self.rounded and len(layers) == 3:
            layers = [Image.merge("RGB", layers)]
        with decoder.decoding("the image"):
            return self._fitted(layers, Bound())

    def _fitted(self, layers: decoder.Layers, bound: Bound) -> NDArray[np.float32]:
        channels, height, width = self.shape
        require(channels in (1, 3), f"a picture has 1 or 3 channels; the model takes {channels}")
        if channels == 1:
            layers = decoder.as_grey(layers, self.rounded, bound)
        if self.digits:
            layers = [as_mnist_digit(layers[0], (width, height), bound)]
        elif (size := self._size_before_crop(*layers[0].size)) != layers[0].size:
            layers = layers if self.rounded else decoder.as_floats(layers)
            layers = resized(layers, size, self.resample, bound)
        left, top = (layers[0].width - width) // 2, (layers[0].height - height) // 2
        levels = np.dstack([np.asarray(layer) for layer in layers])
        levels = levels[top : top + height, left : left + width].transpose(2, 0, 1)
        if len(levels) < channels:
            levels = levels.repeat(channels, 0)
            bound.mix(np.ones((channels, 1)))
        return np.divide(levels, 255, dtype=np.float32).clip(0, 1)

    def _size_before_crop(self, width: int, height: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return (self.resize or self.shape[1:])[::-1]
        short = min(width, height)
        # A shape that is not square may need more than `resize` to be covered.
        scale = max(map(Fraction, (self.resize, *self.shape[1:]), (short, height, width)))
        if width * height * scale**2 > decoder.MAX_PIXELS:
            raise Image.DecompressionBombError
        return int(width * scale), int(height * scale)
