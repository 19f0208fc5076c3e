"""Choosing the training, validation or test part of a source."""

import re
from collections.abc import Iterable
from typing import TypeVar

from preimage.errors import require

Part = TypeVar("Part")

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def words(name: str) -> list[str]:
    """The parts of a name such as `train_images`, `trainX` or `xtest`, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"\b([xy])(train|val|test)|(train|val|test)([xy])\b", r"\1\3 \2\4", spaced)
    return re.findall(r"[^\W_]+", spaced.replace("t10k", "test"))


def split_in(name: str) -> str | None:
    """The split that a file or folder is named after."""
    return next((SPLIT_NAMES[word] for word in words(name) if word in SPLIT_NAMES), None)


def choose(parts: Iterable[tuple[str | None, Part]], split: str, source: object) -> Part:
    """The one part that belongs to `split`. Failing that, the one that belongs to no split."""
    parts = list(parts)
    found = [p for name, p in parts if name == split] or [p for name, p in parts if name is None]
    known = " or ".join(sorted({str(name) for name, _ in parts}))
    require(found, f"{source} has no {split} part; choose the split {known}")
    require(
        len(found) == 1,
        f"{source} has several {split} parts ({', '.join(map(str, found[:4]))}): give one of them",
    )
    return found[0]
