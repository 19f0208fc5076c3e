"""How much data is read into memory at once."""

import math
from collections.abc import Sequence
from pathlib import Path

from preimage.errors import Error, require

MAX_IMAGES = 5_000_000
MAX_LABELS = 50_000_000
"""The images of a source of which only a sample is loaded."""
MAX_VALUES = 2_000_000_000
MAX_FILE_BYTES = 8_000_000_000


def check_size(shape: Sequence[int], source: object, most: int = MAX_IMAGES) -> None:
    """Refuse an array of `shape`, images first, before any of it is read."""
    if shape[0] > most:
        raise Error(f"{source} holds {shape[0]:,} images; the limit is {most:,}")
    if (values := math.prod(shape)) > MAX_VALUES:
        raise Error(
            f"{source} holds {values:,} pixel values; the limit is {MAX_VALUES:,}: "
            "take a sample with --limit"
        )


def check_file_size(path: Path) -> None:
    require(
        path.stat().st_size <= MAX_FILE_BYTES,
        f"{path} is larger than the limit of {MAX_FILE_BYTES / 1e9:g} GB",
    )
