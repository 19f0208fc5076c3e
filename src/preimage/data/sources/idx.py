"""IDX files, the format of MNIST, plain or gzipped."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preimage.data.limits import check_size
from preimage.errors import Error, first_line, require

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            require(
                magic[:3] == _UNSIGNED_BYTES and len(magic) == 4 and 1 <= magic[3] <= 4,
                f"{path} is not an IDX file of bytes",
            )
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            check_size(shape, path)
            content = file.read(math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise Error(f"cannot read {path}: {first_line(error)}") from error
    require(
        len(content) == math.prod(shape),
        f"{path} is damaged: its header promises {math.prod(shape):,} values, "
        f"but {'fewer' if len(content) < math.prod(shape) else 'more'} follow",
    )
    return np.frombuffer(content, np.uint8).reshape(shape)


def label_file(images: Path) -> Path:
    """The labels of an image file: `t10k-labels-idx1-ubyte` for `t10k-images-idx3-...`."""
    start = images.name.rpartition("images")[0] + "labels"
    found = sorted(p for p in images.parent.iterdir() if p.name.startswith(start) and is_idx(p))
    require(found, f"found no label file {start}... beside {images}")
    return found[0]


def is_idx(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(("ubyte", ".idx")) and path.is_file()


def image_files(folder: Path) -> dict[str, Path]:
    """The IDX image files in a folder, by split."""
    found = {}
    for path in sorted(folder.iterdir(), reverse=True):
        name = path.name.lower()
        if "images" in name and not name.startswith(".") and is_idx(path):
            found["test" if "t10k" in name or "test" in name else "train"] = path
    return found
