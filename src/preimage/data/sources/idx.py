"""IDX files, the format of MNIST, plain or gzipped."""

import gzip
import struct
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from preimage.data.sources.arrays import LabelledImages
from preimage.data.sources.splits import split_in
from preimage.data.sources.stored_array import Header, StoredArray
from preimage.errors import require

_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(images: Path, labels: Path) -> LabelledImages:
    return _stored(images).labelled(_stored(labels))


def _stored(path: Path) -> StoredArray:
    def read_header(file: IO[bytes]) -> Header:
        magic = file.read(4)
        require(
            magic[:3] == _UNSIGNED_BYTES and len(magic) == 4 and 1 <= magic[3] <= 4,
            f"{path} is not an IDX file of bytes",
        )
        return struct.unpack(f">{magic[3]}I", file.read(4 * magic[3])), False, np.dtype(np.uint8)

    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return StoredArray(path, partial(opener, path, "rb"), read_header)


def label_file(images: Path) -> Path:
    """The labels of an image file: `t10k-labels-idx1-ubyte` for `t10k-images-idx3-...`."""
    start = images.name.rpartition("images")[0] + "labels"
    found = sorted(p for p in images.parent.iterdir() if p.name.startswith(start) and is_idx(p))
    require(found, f"found no label file {start}... beside {images}")
    return found[0]


def is_idx(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(("ubyte", ".idx")) and path.is_file()


def image_files(folder: Path) -> list[tuple[str | None, Path]]:
    """The IDX image files in a folder, each with its split. A gzipped copy is not counted."""
    found = {}
    for path in sorted(folder.iterdir(), reverse=True):
        name = path.name.lower()
        if "images" in name and not name.startswith(".") and is_idx(path):
            found[name.rpartition("images")[0]] = split_in(name) or "train", path
    return sorted(found.values())
