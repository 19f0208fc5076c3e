"""`load_onnx`, and the module that it returns."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from preimage.data.pictures.preparation import Preparation
from preimage.errors import Error, NewerFormat, first_line
from preimage.runtime.file_kinds import ONNX_FORMAT_VERSION
from preimage.runtime.files import PathLike
from preimage.targets.onnx.engines import Engines
from preimage.targets.onnx.reader import read_onnx


class OnnxModel(nn.Module):
    """Maps any number of images `[N, C, H, W]` in [0, 1] to scores.

    A graph with several outputs that could be its scores returns a tuple of them, and one that has
    only labels returns those.
    """

    def __init__(self, model: ModelProto, sha256: str) -> None:
        super().__init__()
        self.sha256, self.engines = sha256, Engines(model)
        self.classes, self.preparation = _described(model)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        self.engines.input.check(x)
        wants_copy = (x.requires_grad and torch.is_grad_enabled()) or _is_traced()
        uses_copy = wants_copy and not self.engines.no_gradient_reason
        outputs = self.engines.run_copy(x) if uses_copy else self.engines.run(x)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_traced() -> bool:
    """Whether gradient repair is watching the operations, which only the copy can show."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def load_onnx(path: PathLike) -> OnnxModel:
    """Load an image classifier from an ONNX file.

    onnxruntime answers every call that wants no gradient. The other calls go to a torch copy of the
    graph, which is first checked against onnxruntime.

    Args:
        path: The file. External data must lie in its folder.

    Returns:
        A module with the attributes `sha256`, `classes` and `preparation`. The last two are empty
        and None unless the file's metadata has them.

    Raises:
        Error: The file is damaged, is over 2 GB, points outside its folder, or is no classifier of
            images.
    """
    path = Path(path).expanduser()
    try:
        model, sha256 = read_onnx(path)
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            return OnnxModel(model, sha256).eval()
    except (Error, OSError, ValueError, TypeError) as error:
        kind = type(error) if isinstance(error, Error) else Error
        raise kind(f"cannot load {path}: {first_line(error)}") from error


def _described(model: ModelProto) -> tuple[list[str], Preparation | None]:
    """The classes and the preparation that the metadata holds."""
    metadata = {}
    for entry in model.metadata_props:
        with suppress(ValueError):
            metadata[entry.key] = json.loads(entry.value)
    names = metadata.get("classes")
    classes = [str(name) for name in names] if isinstance(names, list) else []
    if (
        model.producer_name == "preimage"
        and metadata.get("format_version", 1) > ONNX_FORMAT_VERSION
    ):
        raise NewerFormat("a later preimage wrote it: upgrade preimage")
    # A quantiser keeps our metadata, under its own name as the producer.
    is_ours = metadata.keys() >= {"format_version", "preparation", "unfamiliar_above"}
    return classes, Preparation(**metadata["preparation"]) if is_ours else None
