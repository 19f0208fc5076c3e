"""How to tell preimage's own files from their content, without importing PyTorch."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

from preimage.errors import require
from preimage.runtime.files import PathLike, Recogniser, check_writable, head, remove_own

PICTURE_MARK = "Drawn by preimage; not data"
"""In the metadata of every plot, explanation and sheet of samples."""

HARDENING_KEY = "preimage_hardening"
"""In the metadata of hardened weights, it holds the record of their training."""

ONNX_FORMAT_VERSION = 1
"""Of the metadata in an exported model."""

_LARGEST_HEADER = 100_000_000


def safetensors_metadata(path: Path) -> dict[str, Any]:
    """Only the header is read, so a file that was cut short still shows whose it is."""
    size = min(int.from_bytes(head(path, 8), "little"), _LARGEST_HEADER)
    return dict(json.loads(head(path, 8 + size)[8:])["__metadata__"])


def is_model(path: Path) -> bool:
    metadata = safetensors_metadata(path)
    return metadata["format"] == "preimage" and "generator" in json.loads(metadata["model"])


def is_hardened(path: Path) -> bool:
    return HARDENING_KEY in safetensors_metadata(path)


def is_onnx_export(path: Path) -> bool:
    # The producer's name is the second field of an ONNX file.
    return head(path, 12)[2:] == b"\x12\x08preimage"


def is_checkpoint(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as pickled:
        start = pickled.read(64)
    return b"\4\0\0\0done" in start and b"\5\0\0\0parts" in start


def remove_checkpoints(folder: Path) -> None:
    remove_own(folder, "*-????????.pt", is_checkpoint)


def has_picture_mark(path: PathLike) -> bool:
    """Whether preimage drew this PNG or JPEG picture. The mark comes before the pixels."""
    return PICTURE_MARK.encode() in head(path, 512)


def prepare_destination(output: Path, data: str, own: Recogniser) -> Path:
    """Check that weights can go to `output`, and return the folder for their checkpoints."""
    # Weights are no image, and beside the class folders they change nothing that is read.
    is_on_top = os.path.realpath(output.parent) == os.path.realpath(os.path.expanduser(data))
    check_writable(output, [] if is_on_top else [data], own)
    checkpoints = output.with_name(f"{output.name}.checkpoints")
    require(
        checkpoints.is_dir() or not os.path.lexists(checkpoints),
        f"cannot keep checkpoints in {checkpoints}: a file is there",
    )
    return checkpoints
