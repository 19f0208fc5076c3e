"""Turning a person's images into a model's input. Needs NumPy and Pillow, but not PyTorch."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preimage.data.pictures.decoder import as_seen, open_image
from preimage.data.pictures.digits import as_mnist_digit
from preimage.errors import Error, require
from preimage.runtime.files import PathLike

Picture = Image.Image | PathLike

_LEAST_DECODED_SIDE = 240
KEPT_PIXELS = 64 * 64
REDUCED_PIXELS = 32 * 32


@dataclass(frozen=True)
class Preparation:
    """How images become a model's input. A model stores this, and applies it at prediction."""

    shape: tuple[int, int, int]
    """Channels, height and width."""
    digits: bool = False
    """Find the ink, make it light on black, and centre it, as was done for MNIST."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))  # JSON gives a list.
        require(
            len(self.shape) == 3 and all(type(size) is int and size > 0 for size in self.shape),
            f"an image shape is three positive whole numbers (C, H, W), not {self.shape}",
        )
        require(not self.digits or self.shape[0] == 1, "digit preparation gives grey images only")

    @classmethod
    def suited_to(
        cls, shape: tuple[int, int, int], size: tuple[int, int] | None, digits: bool
    ) -> "Preparation":
        """For images of about `shape`: at `size` if given, else small enough to learn."""
        channels, height, width = shape
        if digits:
            return cls((1, *(size or (28, 28))), digits)
        if size is None and height * width > KEPT_PIXELS:
            scale = (REDUCED_PIXELS / (height * width)) ** 0.5
            size = (max(1, round(height * scale)), max(1, round(width * scale)))
        return cls((channels, *(size or (height, width))))

    def __call__(self, images: Picture | Iterable[Picture]) -> NDArray[np.float32]:
        """PIL images or image files, as `[N, C, H, W]` in [0, 1]."""
        is_single = isinstance(images, Image.Image | str | os.PathLike)
        return self.stack(map(self.levels, [images] if is_single else images))  # type: ignore[arg-type]

    def stack(self, levels: Iterable[NDArray[np.uint8]]) -> NDArray[np.float32]:
        stacked = np.array(list(levels), dtype=np.uint8).reshape(-1, *self.shape)
        return np.divide(stacked, 255, dtype=np.float32)

    def levels(self, image: Picture) -> NDArray[np.uint8]:
        """One image as `[C, H, W]` bytes."""
        channels, height, width = self.shape
        require(channels in (1, 3), f"a picture has 1 or 3 channels; the model takes {channels}")
        mode = "L" if channels == 1 else "RGB"
        if isinstance(image, str | os.PathLike):
            image = open_image(image, max(_LEAST_DECODED_SIDE, 2 * height, 2 * width), mode)
        if not isinstance(image, Image.Image):
            raise Error(f"expected a PIL image or a file, not {type(image).__name__}")
        image = as_seen(image, mode)
        if self.digits:
            image = as_mnist_digit(image, (width, height))
        elif image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
