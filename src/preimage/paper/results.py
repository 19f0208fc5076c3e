"""What the reproductions share: the names of kept cells, and the files that they write."""

import hashlib
import json
from pathlib import Path
from typing import Any

from torch import nn

import preimage
from preimage.data.dataset import Data, digest
from preimage.runtime.files import writing

FORMAT_VERSION = 1


def fingerprint(model: nn.Module, data: Data) -> str:
    return digest(data.images, data.labels, *model.state_dict().values())


def cell_name(*parts: object) -> str:
    """`parts` must hold everything that the cell's value depends on."""
    return hashlib.sha256(repr((preimage.__version__, parts)).encode()).hexdigest()[:24]


def save(stem: Path, markdown: str, summary: dict[str, Any]) -> None:
    content = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=1)
    for suffix, text in [(".md", markdown), (".json", content)]:
        with writing(stem.with_suffix(suffix)) as file:
            file.write(text.encode())
