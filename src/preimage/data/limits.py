"""How much data is read into memory at once."""

import math
from collections.abc import Sequence
from pathlib import Path

from preimage.errors import require

MAX_IMAGES = 5_000_000
MAX_VALUES = 2_000_000_000
MAX_FILE_BYTES = 8_000_000_000


def check_size(shape: Sequence[int], source: object) -> None:
    """Refuse an array of `shape`, images first, before any of it is read."""
    require(
        not shape or shape[0] <= MAX_IMAGES,
        f"{source} holds {shape[0] if shape else 0:,} images; the limit is {MAX_IMAGES:,}",
    )
    require(
        math.prod(shape) <= MAX_VALUES,
        f"{source} holds {math.prod(shape):,} pixel values; the limit is {MAX_VALUES:,}",
    )


def check_file_size(path: Path) -> None:
    require(
        path.stat().st_size <= MAX_FILE_BYTES,
        f"{path} is larger than the limit of {MAX_FILE_BYTES / 1e9:g} GB",
    )
