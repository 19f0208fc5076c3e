"""Which format a file or a folder holds."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from preimage.data.pictures.batches import deep_peak
from preimage.data.sources import csv_rows, folders, idx, numpy_files
from preimage.data.sources.arrays import Array, LabelledImages, channels_first, unflattened
from preimage.data.sources.file_list import is_file_list, listed_files
from preimage.data.sources.named import NAMED_SETS
from preimage.data.sources.splits import SPLIT_NAMES, choose, split_in, words
from preimage.data.sources.table import read_table
from preimage.errors import Error, require

LabelledFiles = tuple[list[str], list[str]]
"""Image files, and the class of each."""

_LIST_WORDS = frozenset([*SPLIT_NAMES, *"label labels metadata annotations classes".split()])


def read_path(path: Path, split: str, is_sampled: bool) -> LabelledImages:
    require(
        os.path.exists(path),
        f"found no data at {path}: give a folder, a file, or one of {', '.join(NAMED_SETS)}",
    )
    if path.is_dir():
        return _read_folder(path, split, is_sampled)
    require(path.is_file(), f"{path} is not a regular file")
    if idx.is_idx(path):
        require("images" in path.name, f"{path} is not the IDX file of the images")
        return _upright(idx.read_idx(path, idx.label_file(path)), path)
    if path.suffix.lower() == ".npz":
        return numpy_files.read_npz(path, split)
    if path.suffix.lower() == ".npy":
        return numpy_files.read_npy(path)
    require(
        path.suffix.lower() in csv_rows.SUFFIXES,
        f"{path} is not labelled data: give a folder of classes, or IDX, .npz, .npy or CSV",
    )
    if is_file_list(path):
        return _from_files(listed_files(path, split), path)
    return _upright(read_table(path, is_sampled), path)


def _upright(arrays: LabelledImages, path: Path) -> LabelledImages:
    """EMNIST is stored column by column, in IDX and in its CSV copies. Only its name shows that."""
    if words(path.name)[:1] != ["emnist"]:
        return arrays

    def take(rows: Array) -> Array:
        images = np.asarray(arrays.take(rows))
        images = unflattened(images, None, path) if images.ndim == 2 else images
        return channels_first(images, path).swapaxes(2, 3)

    return replace(arrays, take=take)


def _read_folder(folder: Path, split: str, is_sampled: bool) -> LabelledImages:
    folders.entries(str(folder))  # Raises if it cannot be listed.
    if parts := idx.image_files(folder):
        return read_path(choose(parts, split, folder), split, is_sampled)
    found = sorted(path for path in folder.glob("[!.]*.[cCtT][sS][vV]") if path.is_file())
    tables = [(split_in(path.stem), path) for path in found]
    lists = [(part, path) for part, path in tables if _LIST_WORDS.intersection(words(path.stem))]
    try:
        files = folders.labelled_files(folder, split)
    except folders.NoClasses:
        if parts := numpy_files.image_files(folder) or lists or tables:
            return read_path(choose(parts, split, folder), split, is_sampled)
        raise
    # The subfolders are no classes if a list of labels gives several classes to one of them.
    with suppress(Error):
        table = choose(lists, split, folder)
        if is_file_list(table) and _mixes_classes(listed := listed_files(table, split)):
            files = listed
    return _from_files(files, folder)


def _from_files(files: LabelledFiles, source: Path) -> LabelledImages:
    paths, labels = files
    return LabelledImages(
        source, labels, len(paths), lambda rows: [paths[i] for i in rows], lambda: deep_peak(paths)
    )


def _mixes_classes(files: LabelledFiles) -> bool:
    labels = defaultdict(set)
    for path, label in zip(*files, strict=True):
        labels[os.path.dirname(path)].add(label)
    return any(len(found) > 1 for found in labels.values())
