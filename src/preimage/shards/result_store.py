"""Finished pieces of a long job, each in a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from preimage.errors import Error, NewerFormat
from preimage.runtime.model_file import read_model, write_model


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
            return Result(*read_model(self.folder / f"{name}.safetensors"))
        except NewerFormat:
            raise
        except Error:
            return None

    def put(self, name: str, result: Result) -> None:
        if self.folder is not None:
            write_model(self.folder / f"{name}.safetensors", result.values, result.tensors)
