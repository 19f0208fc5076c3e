"""Class names: their order, and matching a data set's names to a model's."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from preimage.errors import Error, require


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts as a person would: 1, 2, 10."""
    parts = re.split(r"([0-9]{1,100})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def class_name(label: object) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, float):
        require(label.is_integer(), f"the label {label} is not a class: use whole numbers or text")
        label = int(label)
    # macOS stores an accent in a file name as a character of its own.
    return unicodedata.normalize("NFC", str(label).strip())


def index_labels(labels: object, source: object) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """One label an image, as written: the index of each, and the class names in order."""
    values = np.asarray(labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    require(
        values.ndim == 1,
        f"{source} has several labels for one image (the labels' shape is {list(values.shape)}); "
        "preimage takes one class an image",
    )
    if values.dtype == object:
        values = np.array([class_name(value) for value in values], dtype=str)
    distinct, index = np.unique(values, return_inverse=True)
    names = [class_name(value) for value in distinct.tolist()]
    classes = tuple(sorted(set(names), key=natural_key))
    position = {name: place for place, name in enumerate(classes)}
    return np.array([position[name] for name in names], dtype=np.int64)[index], classes


def match_classes(found: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The place of each `found` name among the model's classes."""
    exact = {name: place for place, name in enumerate(wanted)}
    # No folder can be named `T-shirt/top`, so case and separators may differ.
    loose = {_loosely(name): place for place, name in enumerate(wanted)}
    if len(loose) < len(wanted):
        loose = {}
    has_numbers = any(name.isdecimal() for name in wanted)
    numbered = {} if has_numbers else {str(place): place for place in range(len(wanted))}
    if all(name in numbered for name in found):
        return [numbered[name] for name in found]
    places = [exact.get(name, loose.get(_loosely(name), -1)) for name in found]
    if missing := [name for name, place in zip(found, places, strict=True) if place < 0]:
        raise Error(f"the model has no class {_some(missing)}; its classes are {_some(wanted)}")
    return places


def _loosely(name: str) -> str:
    return re.sub(r"(?<=\w)[-_/\\: ]+", " ", name.casefold())


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
