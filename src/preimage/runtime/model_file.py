"""The model file: one safetensors file whose metadata describes the model."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from preimage.errors import Error, NewerFormat, first_line, require
from preimage.runtime.files import PathLike, writing


class FileFormat(NamedTuple):
    name: str
    version: int
    """The version that is written. It and all earlier ones are read."""


MODEL_FORMAT = FileFormat("preimage", 2)


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(description.encode() + safetensors.torch.save(tensors)).hexdigest()


def _compact(tensor: Tensor) -> Tensor:
    """Float32 is stored as float16 where that loses nothing."""
    tensor = tensor.detach().cpu().contiguous()
    fits = tensor.dtype == torch.float32 and (tensor.half() == tensor).all()
    return tensor.half() if fits else tensor.clone()


def write_model(
    path: PathLike,
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    file_format: FileFormat = MODEL_FORMAT,
) -> None:
    """Write one safetensors file with a checksum, whole or not at all.

    Args:
        path: The file to write.
        description: Anything that JSON can hold.
        tensors: The tensors, by name.
        file_format: The name and version to record.

    Raises:
        Error: The file cannot be written.
    """
    tensors = {name: _compact(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description)
    metadata = {
        "format": file_format.name,
        "format_version": str(file_format.version),
        "model": text,
        "sha256": _checksum(text, tensors),
    }
    with writing(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


def read_model(
    path: Path, file_format: FileFormat = MODEL_FORMAT
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read what `write_model` wrote.

    Args:
        path: The file.
        file_format: The name that the file must have, and the latest version that it may have.

    Returns:
        The description and the tensors, with float16 back in float32.

    Raises:
        NewerFormat: The file has a later version.
        Error: The file is damaged, or has another format.
    """
    require(not path.is_dir(), f"{path} is a folder, not a model file")
    require(path.suffix.lower() != ".onnx", f"{path} is an ONNX file, which only audit takes")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            require(
                metadata.get("format") == file_format.name,
                f"{path} is a safetensors file, but not a {file_format.name} model",
            )
            version = metadata.get("format_version")
            if version not in [str(known + 1) for known in range(file_format.version)]:
                raise NewerFormat(
                    f"{path} has format version {version!r}, "
                    f"and this preimage reads up to {file_format.version}: upgrade preimage"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(
            f"cannot load {path}: {diagnose(path) or 'it is cut short or damaged'}"
        ) from error
    require(
        metadata.get("sha256") == _checksum(metadata.get("model", ""), tensors),
        f"cannot load {path}: it is damaged, and fails its checksum",
    )
    restored = {n: t.float() if t.dtype == torch.half else t.clone() for n, t in tensors.items()}
    return json.loads(metadata["model"]), restored


def diagnose(path: Path) -> str | None:
    """What a file of weights holds instead, if it is one of the usual mishaps."""
    try:
        with path.open("rb") as file:
            start = file.read(200)
    except OSError as error:
        return first_line(error)
    if not start:
        return "it is empty"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights: run `git lfs pull`"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "it is an HTML page, probably from a download that failed"
    return None
