"""Choosing the training, validation or test part of a source."""

from collections.abc import Mapping
from typing import TypeVar

from preimage.errors import require

Part = TypeVar("Part")

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def choose(parts: Mapping[str, Part], split: str, source: object) -> Part:
    require(
        split in parts,
        f"{source} has no {split} part; choose the split {' or '.join(sorted(parts))}",
    )
    return parts[split]
