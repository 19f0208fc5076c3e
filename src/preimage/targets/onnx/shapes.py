"""The operators that make, move, pick and convert values."""

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from preimage.targets.onnx.steps import FLOATS, Ints, Operator, ints

_PAD_MODES = {"edge": "replicate", "wrap": "circular"}


def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | float | None = None,
    axes: Ints | None = None,
    mode: str = "constant",
) -> Tensor:
    axes, amounts = ints(axes) or range(x.dim()), ints(pads)
    by_axis = {axis % x.dim(): amounts[place :: len(axes)] for place, axis in enumerate(axes)}
    first = min([x.dim() - 2, *(axis for axis, pair in by_axis.items() if any(pair))])
    # PyTorch counts from the last axis, and reflects only where the leading ones are left out.
    padded = reversed(range(max(first, 0), x.dim()))
    flat = [amount for axis in padded for amount in by_axis.get(axis, (0, 0))]
    fill = None if value is None or mode != "constant" else float(value)
    return functional.pad(x, flat, _PAD_MODES.get(mode, mode), fill)


def _constant(**attributes: Any) -> Tensor:
    (value,) = attributes.values()
    return torch.as_tensor(value)


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    if to in FLOATS:
        return x.float()
    if to in (TensorProto.UINT8, TensorProto.INT8) and x.is_floating_point():
        return x + (x.trunc() - x).detach()
    return x.bool() if to == TensorProto.BOOL else x.long()


def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    sides = enumerate(ints(shape))
    return x.reshape([side if side or allowzero else x.shape[axis] for axis, side in sides])


def reshape_widened(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    """Takes a first side of 1 for the batch."""
    first, *rest = ints(shape)
    return _reshape(x, [len(x) if first == 1 else first, *rest], allowzero)


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    places = ints(axes)
    for axis in sorted(place % (x.dim() + len(places)) for place in places):
        x = x.unsqueeze(axis)
    return x


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    count = len(ints(starts))
    cuts = map(slice, ints(starts), ints(ends), ints(steps) or [1] * count)
    for axis, cut in zip(ints(axes) or range(count), cuts, strict=True):
        kept = range(x.shape[axis])[cut]
        index: Any = slice(kept.start, kept.stop, kept.step) if kept.step > 0 else list(kept)
        x = x[(*[slice(None)] * (axis % x.dim()), index)]
    return x


def _split(
    x: Tensor, split: Ints | None = None, axis: int = 0, *, num_outputs: int
) -> tuple[Tensor, ...]:
    return x.split(ints(split) or -(-x.shape[axis] // num_outputs), axis)


def _split_to_sequence(
    x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(split.tolist(), axis))


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    index: Any = (*[slice(None)] * (axis % x.dim()), indices.long())
    return x[index]


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


OPERATORS: dict[str, Operator] = {
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=0.0: (
        torch.as_tensor(value).reshape(()).expand(ints(shape))
    ),
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item()),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Size": lambda x: torch.tensor(x.numel()),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Squeeze": lambda x, axes=None: x.squeeze(ints(axes) or list(range(x.dim()))),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.dim()))[::-1]),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(ints(shape)))),
    "Tile": lambda x, repeats: x.repeat(ints(repeats)),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": lambda sequence, position: sequence[int(position)],
    "Slice": _slice,
    "Pad": pad,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "GatherND": lambda x, indices, batch_dims=0: x[indices.unbind(-1)],
    "ScatterND": lambda x, indices, values, reduction="none": x.index_put(
        indices.unbind(-1), values, accumulate=reduction == "add"
    ),
    "Trilu": lambda x, k=0, upper=1: x.triu(int(k)) if upper else x.tril(int(k)),
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
