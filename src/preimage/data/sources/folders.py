"""Folders of image files."""

import os
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preimage.data.class_names import natural_key
from preimage.data.pictures.decoder import SUFFIXES, as_seen, open_image
from preimage.data.pictures.preparation import Preparation
from preimage.data.sources.splits import SPLIT_NAMES, choose
from preimage.errors import Error, first_line, require

Decoded = tuple[str, NDArray[np.uint8] | Error]

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
_SHAPE_SAMPLE = 60
_FILES_A_TASK = 16
# Threads pay off only while Pillow decodes; on smaller files they just fight over the GIL.
_THREADED_BYTES = 20_000


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """The names of a folder's subfolders and of its images, in natural order."""
    folders, images = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
                    images.append(entry.name)
    except OSError as error:
        raise Error(f"cannot read {folder}: {first_line(error)}") from error
    return sorted(folders, key=natural_key), sorted(images, key=natural_key)


def images_in(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every image below `folder`. A link back to a folder `above` it is not followed."""
    if (real := os.path.realpath(folder)) in above:
        return
    folders, images = _entries(folder)
    yield from (os.path.join(folder, name) for name in images)
    for name in folders:
        yield from images_in(os.path.join(folder, name), above | {real})


def labelled_files(folder: Path, split: str) -> tuple[list[str], list[str]]:
    """The images in a folder that has a subfolder for each class, and the class of each."""
    names, _ = _entries(str(folder))
    parts = {SPLIT_NAMES[name.lower()]: name for name in names if name.lower() in SPLIT_NAMES}
    # `train` may be a class, beside `car` and `bus`: a split holds folders, or stands alone.
    if (
        any(_entries(str(folder / name))[0] for name in parts.values())
        or len(parts) == len(names) > 0
    ):
        folder = folder / choose(parts, split, folder)
        names, _ = _entries(str(folder))
    pairs = [(path, name) for name in names for path in images_in(str(folder / name))]
    require(pairs, f"found no labelled images in {folder}: it needs a subfolder for each class")
    return [path for path, _ in pairs], [name for _, name in pairs]


def typical_shape(paths: Sequence[str]) -> tuple[int, int, int]:
    """The median size of a sample of the images, in colour if any of them has colour."""
    sizes, has_colour = [], False
    for path in paths[:: max(1, len(paths) // _SHAPE_SAMPLE)]:
        pixels = np.asarray(as_seen(open_image(Path(path)), "RGB"))
        sizes.append(pixels.shape[:2])
        has_colour = has_colour or bool((pixels != pixels[..., :1]).any())
    height, width = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    return 3 if has_colour else 1, height, width


def decode_each(paths: Iterable[str], preparation: Preparation) -> Iterator[Decoded]:
    """Each file with its prepared image, or with the error that it caused, in order."""

    def decode(path: str) -> Decoded:
        try:
            return path, preparation.levels(Path(path))
        except Error as error:
            return path, error if str(Path(path)) in str(error) else Error(f"{path}: {error}")

    def decode_all(group: list[str]) -> list[Decoded]:
        return [decode(path) for path in group]

    paths, workers = iter(paths), min(8, os.cpu_count() or 1)
    pending: deque[Future[list[Decoded]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while group := list(islice(paths, _FILES_A_TASK)):
            if pending or (
                os.path.isfile(group[0]) and os.path.getsize(group[0]) > _THREADED_BYTES
            ):
                pending.append(pool.submit(decode_all, group))
            else:
                yield from decode_all(group)
            if len(pending) > workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
