"""The kinds of model that can be audited."""

from typing import Any

from preimage.errors import Error
from preimage.targets.function import FunctionTarget
from preimage.targets.hub import HubTarget
from preimage.targets.onnx.target import OnnxTarget
from preimage.targets.target import Target

KINDS: list[type[Target]] = [Target, OnnxTarget, HubTarget, FunctionTarget]


def is_source(name: str) -> bool:
    """Whether a kind of target opens this name."""
    return any(kind.accepts(name) for kind in KINDS)


def open_target(model: Any) -> Target:
    """The target of the first kind that accepts `model`."""
    if isinstance(model, Target):
        return model
    if kind := next((kind for kind in KINDS if kind.accepts(model)), None):
        return kind(model)
    raise Error(
        "the model must be a torch.nn.Module, an ONNX file, hf:NAME or a function, "
        f"not {str(model)[:80] if isinstance(model, str) else type(model).__name__}"
    )
