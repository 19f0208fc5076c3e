"""Data that a program hands over: a pair `(images, labels)`, a `Dataset` or a `DataLoader`."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from preimage.data.class_names import distinct_names
from preimage.data.limits import MAX_LABELS, check_size
from preimage.data.pictures.batches import deep_peak
from preimage.data.pictures.preparation import Picture
from preimage.data.sources.arrays import Array, LabelledImages, channels_first
from preimage.data.validation import check_images
from preimage.errors import Error, require

_SOURCE = "the data"
_PICTURES = (Image.Image, str, os.PathLike)
_IMAGE_KEYS = ("image", "images", "img", "pixel_values", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")
# A sample of a Dataset with more values than this is taken in a second pass.
_KEPT_VALUES = 50_000_000


def read_memory(source: Any, is_sampled: bool) -> LabelledImages:
    is_stream = isinstance(source, Dataset | DataLoader)
    images, given = _first_pass(source, is_sampled) if is_stream else source
    labels = _as_array(given)

    def take(rows: Array) -> Array | list[Picture]:
        taken: Any
        if images is None:
            taken = _second_pass(source, labels, rows)
        elif isinstance(images, np.ndarray | torch.Tensor):
            check_size((len(rows), *images.shape[1:]), _SOURCE)
            taken = images if len(rows) == len(images) else images[rows]
        else:
            taken = [images[row] for row in rows.tolist()]
        if isinstance(taken[0], _PICTURES):
            return list(taken)
        array = channels_first(_as_array(taken), _SOURCE)
        return check_images(array).clamp(0, 1).numpy() if array.dtype.kind == "f" else array

    def peak() -> float:
        return max(
            deep_peak([image]) if isinstance(image, _PICTURES) else float(_as_array(image).max())
            for image in ((image for image, _ in _items(source)) if images is None else images)
        )

    count = len(labels if images is None else images)
    return LabelledImages(_SOURCE, labels, count, take, peak, _classes(source))


def _classes(source: Any) -> tuple[str, ...] | None:
    """The names of a Dataset's classes, also from behind a `DataLoader` or a `Subset`."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    names = getattr(source, "classes", None)
    return distinct_names(names) if isinstance(names, list | tuple) else None


def _items(source: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(source, DataLoader | IterableDataset) and hasattr(source, "__len__"):
        yield from (_pair(source[index]) for index in range(len(source)))
    elif isinstance(source, DataLoader) and source.batch_sampler is not None:
        for batch in source:
            yield from zip(*_pair(batch), strict=True)
    else:
        yield from map(_pair, source)


def _pair(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        item = [item[key] for keys in (_IMAGE_KEYS, _LABEL_KEYS) for key in keys if key in item]
        require(len(item) == 2, "each item of the data must have one image key and one label key")
    require(isinstance(item, list | tuple), "each item of the data must be an image and its label")
    return item[0], item[1]


def _first_pass(source: Any, is_sampled: bool) -> tuple[list[Any] | None, list[Any]]:
    """The images, or None if a sample is wanted and they are too many to keep; and the labels."""
    images: list[Any] = []
    labels, values = [], 0
    for image, label in _items(source):
        labels.append(_as_array(label).tolist())
        values += math.prod(image.size if isinstance(image, Image.Image) else np.shape(image))
        if is_sampled and values > _KEPT_VALUES:
            images.clear()
            check_size((len(labels),), _SOURCE, MAX_LABELS)
        else:
            images.append(image)
            check_size((1, values), _SOURCE)
    return images if len(images) == len(labels) else None, labels


def _second_pass(source: Any, labels: Array, rows: Array) -> list[Any]:
    if not isinstance(source, DataLoader | IterableDataset) and hasattr(source, "__len__"):
        return [_pair(source[row])[0] for row in rows.tolist()]
    # A loader may shuffle anew, so a row is found again as the nth image of its label.
    places, seen = {}, Counter[str]()
    wanted = {row: place for place, row in enumerate(rows.tolist())}
    for row, label in enumerate(labels.tolist()):
        seen[str(label)] += 1
        if row in wanted:
            places[str(label), seen[str(label)]] = wanted[row]
    taken: list[Any] = [None] * len(rows)
    seen.clear()
    for image, label in _items(source):
        seen[key := str(_as_array(label).tolist())] += 1
        if (key, seen[key]) in places:
            # A copy, since a view would keep its whole batch in memory.
            copy = image if isinstance(image, _PICTURES) else _as_array(image).copy()
            taken[places.pop((key, seen[key]))] = copy
        if not places:
            return taken
    raise Error("the data gave fewer images the second time that it was read")


def _as_array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        return np.stack([_as_array(value) for value in values])
    return np.asarray(values)
