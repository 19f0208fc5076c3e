"""What the reproductions share: the names of kept cells, and the files that they write."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

import preimage
from preimage.data.dataset import Data, digest
from preimage.errors import require
from preimage.runtime.files import Recogniser, check_writable, head, writing

FORMAT_VERSION = 1


def fingerprint(model: nn.Module, data: Data) -> str:
    return digest(data.images, data.labels, *model.state_dict().values())


def cell_name(*parts: object) -> str:
    """`parts` must hold everything that the cell's value depends on."""
    return hashlib.sha256(repr((preimage.__version__, parts)).encode()).hexdigest()[:24]


def check(stem: Path, opening: str, inputs: Iterable[object] = ()) -> None:
    """Fail now if `save` would. `opening` is how the Markdown starts."""
    for path, own in _files(stem, opening).items():
        check_writable(path, inputs, own)
    cells = stem.parent / "cells"
    require(cells.is_dir() or not cells.exists(), f"cannot keep cells in {cells}: a file is there")


def save(stem: Path, opening: str, markdown: str, summary: dict[str, Any]) -> None:
    content = json.dumps({"format_version": FORMAT_VERSION, **summary}, indent=1)
    for (path, own), text in zip(_files(stem, opening).items(), (markdown, content), strict=True):
        with writing(path, own) as file:
            file.write(text.encode())


def _files(stem: Path, opening: str) -> dict[Path, Recogniser]:
    return {
        stem.with_suffix(".md"): lambda path: head(path).startswith(opening.encode()),
        stem.with_suffix(".json"): _is_summary,
    }


def _is_summary(path: Path) -> bool:
    keys = json.loads(path.read_bytes()).keys()
    return "format_version" in keys and (keys >= {"claims", "cells"} or keys >= {"threat", "rows"})
