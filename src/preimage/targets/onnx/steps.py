"""What the copies of ONNX operators share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

Operator = Callable[..., Any]
"""Takes a node's inputs in order, with None for those left out, and its attributes by name."""
Ints = Tensor | Sequence[int]
"""An attribute in older operator sets, and an input in newer ones."""

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True)
class Step:
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any] = field(default_factory=dict)


def ints(values: Ints | None) -> list[int]:
    if isinstance(values, Tensor):
        return values.flatten().tolist()
    return list(values or ())


def as_tensor(proto: TensorProto) -> Tensor:
    """The copy computes in float32, whatever the graph does."""
    array = numpy_helper.to_array(proto)
    return torch.tensor(array.astype("f4") if proto.data_type in FLOATS else array)
