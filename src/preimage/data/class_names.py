"""Class names: their order, and matching a data set's names to a model's."""

import re
import unicodedata
from collections import Counter, defaultdict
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


def index_labels(
    labels: object, source: object, known: tuple[str, ...] | None = None
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """One label an image, as written: the index of each, and the class names in order.

    Labels that are indices into the `known` names stay as they are.
    """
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
    if known and values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < len(known):
        return values.astype(np.int64), known
    if values.dtype == object:
        values = np.array([class_name(value) for value in values], dtype=str)
    distinct, index = np.unique(values, return_inverse=True)
    names = [class_name(value) for value in distinct.tolist()]
    classes = tuple(sorted(set(names), key=natural_key))
    position = {name: place for place, name in enumerate(classes)}
    return np.array([position[name] for name in names], dtype=np.int64)[index], classes


def distinct_names(names: Sequence[object]) -> tuple[str, ...]:
    """The names, with its number after each one that is repeated: `crane (134)`."""
    plain = [class_name(name) for name in names]
    counts = Counter(plain)
    return tuple(f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(plain))


def match_classes(found: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Find a data set's classes among a model's.

    Args:
        found: Each is a class's name, one of its comma-separated synonyms, or its number. Numbers
            count from 0, and only if no class of the model is itself named by a number.
        wanted: The model's classes, in which a name may be repeated.

    Returns:
        The place of each `found` name in `wanted`.

    Raises:
        Error: A name fits no class, or several.
    """
    whole, synonyms, loose = (defaultdict[str, set[int]](set) for _ in range(3))
    has_numbers = any(name.isdecimal() for name in wanted)
    for place, names in enumerate(
        zip(map(class_name, wanted), distinct_names(wanted), strict=True)
    ):
        for name in names if has_numbers else (*names, str(place)):
            whole[name].add(place)
            loose[_loosely(name)].add(place)
        for name in filter(None, map(str.strip, names[0].split(","))):
            # A number after a comma, as in `1,000`, is no synonym.
            if not name.isdecimal():
                synonyms[name].add(place)
                loose[_loosely(name)].add(place)
    places = [whole[name] or synonyms[name] or loose[_loosely(name)] for name in found]
    if missing := [name for name, fits in zip(found, places, strict=True) if not fits]:
        raise Error(f"the model has no class {_some(missing)}; its classes are {_some(wanted)}")
    for name, fits in zip(found, places, strict=True):
        if len(fits) > 1:
            which = " and ".join(f"{place} ({wanted[place]!r})" for place in sorted(fits)[:5])
            example = distinct_names(wanted)[min(fits)] if has_numbers else str(min(fits))
            raise Error(
                f"the class {name!r} is ambiguous: it fits the model's classes {which}; "
                f"name it so that it fits one, such as {example!r}"
            )
    return [min(fits) for fits in places]


def _loosely(name: str) -> str:
    """No folder can be named `T-shirt/top`, so case, separators and leading zeros may differ."""
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return re.sub(r"(?<=\w)[-_/\\:,\s]+", " ", name.casefold())


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
