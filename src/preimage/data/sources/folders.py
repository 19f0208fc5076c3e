"""Folders of image files."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from preimage.data.class_names import class_name, natural_key
from preimage.data.pictures.decoder import SUFFIXES
from preimage.data.sources.splits import SPLIT_NAMES, choose, words
from preimage.errors import Error, first_line, require
from preimage.runtime.file_kinds import has_picture_mark

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
_REPORT_FILES = frozenset({"report.json", "images.safetensors"})
_REPORT_FOLDERS = frozenset({"adversarials", "shards"})
_PLAIN_WORDS = frozenset([*SPLIT_NAMES, *"image images img imgs".split()])
# Looking for preimage's own mark takes a read, and nothing that it draws is smaller than this.
_LEAST_DRAWN_BYTES = 2000


class NoClasses(Error):
    """A folder has no subfolders that could be classes."""


def entries(folder: str) -> tuple[list[str], list[str]]:
    """A folder's subfolders and images, in natural order, without preimage's own output."""
    try:
        with os.scandir(folder) as listing:
            found = [e for e in listing if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS]
    except OSError as error:
        raise Error(f"cannot read {folder}: {first_line(error)}") from error
    is_report = _REPORT_FILES.issubset(entry.name for entry in found)
    folders, images = [], []
    for entry in found:
        # A link that leads back to itself makes `is_dir` raise.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            if not (is_report and entry.name in _REPORT_FOLDERS):
                folders.append(entry.name)
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES and not _is_drawn(entry):
            images.append(entry.name)
    return sorted(folders, key=natural_key), sorted(images, key=natural_key)


def _is_drawn(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # The decoder names such a file.
        return entry.stat().st_size > _LEAST_DRAWN_BYTES and has_picture_mark(entry.path)
    return False


def images_in(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every image below `folder`. A link back to a folder `above` it is not followed.

    A folder that cannot be listed stands for itself, and so fails like one unreadable image.
    """
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        folders, images = entries(folder)
    except Error:
        folders, images = [], []
        yield folder
    yield from (os.path.join(folder, name) for name in images)
    for name in folders:
        yield from images_in(os.path.join(folder, name), above | {real})


def _by_subfolder(folder: Path) -> dict[str, list[str]]:
    above = frozenset([os.path.realpath(folder)])
    found = {name: list(images_in(str(folder / name), above)) for name in entries(str(folder))[0]}
    return {name: images for name, images in found.items() if images}


def labelled_files(folder: Path, split: str) -> tuple[list[str], list[str]]:
    """The images in a folder that has a subfolder for each class, and the class of each."""
    names = entries(str(folder))[0]
    parts = [
        (SPLIT_NAMES[name.lower()], folder / name) for name in names if name.lower() in SPLIT_NAMES
    ]
    # `train` may be a class, beside `car` and `bus`: a split holds folders of images.
    if any(_has_images(path / name) for _, path in parts for name in entries(str(path))[0]):
        folder = choose(parts, split, folder)
    found = _by_subfolder(folder)
    if all(map(_is_no_class, found)):
        raise NoClasses(
            f"found no labelled images in {folder}: it needs a subfolder for each class, "
            "or a CSV file of file names and labels"
        )
    for name, count in Counter(map(class_name, found)).most_common(1):
        require(count == 1, f"{folder} has {count} subfolders named {name!r}: merge or rename them")
    return [p for paths in found.values() for p in paths], [n for n in found for _ in found[n]]


def _has_images(folder: Path) -> bool:
    return any(images_in(str(folder)))


def _is_no_class(name: str) -> bool:
    """As `images`, `train_images` or `images_part_1`."""
    found = {word for word in words(name) if not word.isdecimal()}
    return bool(found & _PLAIN_WORDS) and found - _PLAIN_WORDS <= {"data", "set", "part"}
