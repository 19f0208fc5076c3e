"""Finished pieces of a long job, each in a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from preimage.errors import Error, NewerFormat
from preimage.runtime.file_kinds import is_model, safetensors_metadata
from preimage.runtime.files import check_replaceable
from preimage.runtime.model_file import FileFormat, read_model, write_model

_FORMAT = FileFormat("preimage-shard", 1)


@dataclass(frozen=True)
class Result:
    values: dict[str, Any]
    """Whatever JSON can hold."""
    tensors: dict[str, Tensor] = field(default_factory=dict)


Task = Callable[[Any], Result]
"""Takes what all tasks of the job share."""


@dataclass(frozen=True)
class ResultStore:
    folder: Path | None
    """None keeps nothing."""

    def get(self, name: str) -> Result | None:
        """None if the result is missing or damaged: either way, it has to be computed."""
        if self.folder is None:
            return None
        try:
            return Result(*read_model(self.folder / f"{name}.safetensors", _FORMAT))
        except NewerFormat:
            raise
        except Error:
            return None

    def put(self, name: str, result: Result) -> None:
        if self.folder is not None:
            check_replaceable(path := self.folder / f"{name}.safetensors", _is_result)
            write_model(path, result.values, result.tensors, _FORMAT)

    def own_files(self, *patterns: str) -> list[Path]:
        """The results whose names match. Another's file by such a name is an `Error`."""
        folders = [self.folder] if self.folder else []
        paths = [p for f in folders for name in patterns for p in f.glob(f"{name}.safetensors")]
        for path in paths:
            check_replaceable(path, _is_result)
        return paths


def _is_result(path: Path) -> bool:
    """Of this format, or of the model files' one, which results had before they had their own."""
    metadata = safetensors_metadata(path)
    return metadata["format"] in (_FORMAT.name, "preimage") and not is_model(path)
