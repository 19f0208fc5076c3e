"""NumPy's files: an `.npz` archive, or an `.npy` of images beside one of labels."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from preimage.data.sources.arrays import LabelledImages
from preimage.data.sources.splits import SPLIT_NAMES, choose, split_in, words
from preimage.data.sources.stored_array import Header, StoredArray
from preimage.errors import Error, first_line, require

_IMAGE_WORDS = frozenset("x image images img imgs data inputs features".split())
_LABEL_WORDS = frozenset("y label labels lbl lbls target targets".split())


def read_npz(path: Path, split: str) -> LabelledImages:
    """Images and labels as in Keras (`x_train`), MedMNIST (`train_images`), or unsplit."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
    except Exception as error:  # A damaged directory fails in many ways.
        raise Error(f"{path} is damaged, or not an .npz file: {first_line(error)}") from error
    images, labels = (
        StoredArray(path, partial(_member, path, members[key]), _header)
        for key in _keys(set(members), split, path)
    )
    return images.labelled(labels)


def _keys(members: set[str], split: str, path: Path) -> tuple[str, str]:
    parts = {
        part: keys
        for name, part in SPLIT_NAMES.items()
        for keys in [(f"x_{name}", f"y_{name}"), (f"{name}_images", f"{name}_labels")]
        if members.issuperset(keys)
    }
    if parts:
        return choose(parts.items(), split, path)
    for keys in [("images", "labels"), ("x", "y")]:
        if members.issuperset(keys):
            return keys
    raise Error(
        f"{path} holds {sorted(members)[:12]}; expected x_train and y_train, "
        "train_images and train_labels, or images and labels"
    )


@contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        yield file


def _header(file: IO[bytes]) -> Header:
    is_first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)


def read_npy(images: Path, labels: Path | None = None) -> LabelledImages:
    """`labels` defaults to the file beside `images` that is named like it."""
    if labels is None:
        require(not _is_labels(images), f"{images} holds labels: give the file of the images")
        found = _label_files(images)
        require(
            len(found) == 1,
            f"found {len(found) or 'no'} files of labels beside {images}: name the two alike, "
            "as images.npy and labels.npy, or x_test.npy and y_test.npy",
        )
        labels = found[0]
    x, y = (StoredArray(path, partial(path.open, "rb"), _header) for path in (images, labels))
    return x.labelled(y)


def image_files(folder: Path) -> list[tuple[str | None, Path]]:
    """The `.npy` files of images that have labels, each with its split."""
    paths = [path for path in _npy_files(folder) if not _is_labels(path) and _label_files(path)]
    return [(split_in(path.stem), path) for path in paths]


def _npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[nN][pP][yY]"))


def _is_labels(path: Path) -> bool:
    return not _LABEL_WORDS.isdisjoint(words(path.stem))


def _label_files(images: Path) -> list[Path]:
    def subject(path: Path) -> set[str]:
        return set(words(path.stem)) - _IMAGE_WORDS - _LABEL_WORDS

    labels = [path for path in _npy_files(images.parent) if _is_labels(path)]
    alike = [path for path in labels if subject(path) == subject(images)]
    # As in CIFAR-10-C, the only file of labels may serve images of any name.
    return alike or [path for path in labels if len(labels) == 1 and not subject(path)]
