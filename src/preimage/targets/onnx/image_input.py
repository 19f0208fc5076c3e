"""How a graph takes its images: their layout, their type, and the size of a batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from onnx import GraphProto, TensorProto
from torch import Tensor

from preimage.errors import Error, require
from preimage.targets.onnx.quantisation import rounded
from preimage.targets.onnx.reader import sides_of

Shape = tuple[int | None, int | None, int | None]

_DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
}
_CHANNELS = (1, 3, 4)
_LEAST_FLAT_VALUES, _MOST_VALUES = 16, 2**26


@dataclass(frozen=True)
class ImageInput:
    name: str
    dtype: torch.dtype
    batch: int | None
    """None where any number of images will do."""
    shape: Shape
    """Channels, height and width. Of a flat input, it is a guess that the image is square."""
    sides: tuple[int | None, ...]
    """As the graph declares them."""
    channels_last: bool = False

    @classmethod
    def of(cls, graph: GraphProto) -> "ImageInput":
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in weights]
        names = ", ".join(repr(value.name) for value in inputs[:5])
        require(len(inputs) == 1, f"it takes {len(inputs)} inputs ({names}), not one of images")
        kind = inputs[0].type.tensor_type
        sides: list[Any] = sides_of(inputs[0]) if kind.HasField("shape") else [None] * 4
        layout = _layout(sides) if kind.elem_type in _DTYPES else None
        if layout is None:
            described = f"{TensorProto.DataType.Name(kind.elem_type).lower()} {sides}"
            raise Error(f"its input {names} is {described}, which is not images")
        values = math.prod(side or 1 for side in sides)
        require(
            values <= _MOST_VALUES,
            f"its input has {values:,} values, and the limit is {_MOST_VALUES:,}",
        )
        batch, shape, channels_last = layout
        return cls(inputs[0].name, _DTYPES[kind.elem_type], batch, shape, (*sides,), channels_last)

    def check(self, x: Tensor) -> None:
        if len(self.sides) == 2:
            wanted, fits = f"of {self.sides[1]} values", x.shape[1:].numel() == self.sides[1]
        else:
            wanted = f"of shape {list(self.shape)}"
            fits = all(a in (None, b) for a, b in zip(self.shape, x.shape[1:], strict=False))
        require(fits and x.dim() == 4, f"the model takes images {wanted}, not {list(x.shape[1:])}")

    def arrange(self, x: Tensor) -> Tensor:
        """One batch `[N, C, H, W]` in [0, 1], as the graph takes it but still in floating point."""
        x = x.movedim(1, 3) if self.channels_last else x
        if len(self.sides) == 2:
            x = x.flatten(1)
        elif len(self.sides) == 3:
            x = x[:, 0] if self.shape[0] == 1 else x[0]
        return rounded((255 * x).clamp(0, 255)) if self.dtype == torch.uint8 else x


def _layout(sides: list[int | None]) -> tuple[int | None, Shape, bool] | None:
    """The batch size, the shape of an image, and whether its channels come last."""
    match sides:
        case [batch, height, width, last] if last in _CHANNELS and height not in _CHANNELS:
            return batch, (last, height, width), True
        case [batch, channels, height, width]:
            return batch, (channels, height, width), False
        case [3, height, width]:
            return 1, (3, height, width), False
        case [height, width, 3]:
            return 1, (3, height, width), True
        case [batch, height, width] if 1 not in (height, width):
            return batch, (1, height, width), False
        case [batch, int(values)] if values >= _LEAST_FLAT_VALUES:
            for channels in (1, 3):
                if channels * (side := math.isqrt(values // channels)) ** 2 == values:
                    return batch, (channels, side, side), False
            return batch, (None, None, None), False
    return None
