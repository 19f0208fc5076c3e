"""Reading an ONNX file that may be damaged, huge, or point at other files."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto

from preimage.errors import Error, require
from preimage.runtime.model_file import diagnose

# Protocol buffers hold no more.
_MOST_BYTES = 2**31 - 2**20
_MOST_VALUES = 2**30
_TOO_LARGE = "it is larger than the limit of 2 GB"
_DAMAGED = "it is cut short or damaged, or is no ONNX file"


def read_onnx(path: Path) -> tuple[ModelProto, str]:
    """The model with its external data inside, and the SHA-256 of the bytes that were read."""
    require(path.is_file(), "there is no such file")
    require((size := path.stat().st_size) <= _MOST_BYTES, _TOO_LARGE)
    try:
        model = ModelProto.FromString(content := path.read_bytes())
    except Exception as error:
        raise Error(diagnose(path) or _DAMAGED) from error
    require(model.graph.output and model.opset_import, diagnose(path) or _DAMAGED)
    _check_sizes(model)
    outside = [t for t in parts_in(model, TensorProto) if t.data_location == TensorProto.EXTERNAL]
    spans = [_span(tensor, path) for tensor in outside]
    require(size + sum(length for *_, length in spans) <= _MOST_BYTES, _TOO_LARGE)
    total = hashlib.sha256(content)
    for tensor, (source, offset, length) in zip(outside, spans, strict=True):
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
        total.update(tensor.raw_data)
    return model, total.hexdigest()


def parts_in(message: Any, kind: type) -> Iterator[Any]:
    """Every message of that `kind` inside `message`, in subgraphs and functions too."""
    if isinstance(message, kind):
        yield message
    if not isinstance(message, TensorProto | ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from parts_in(part, kind)


def sides_of(value: ValueInfoProto) -> list[int | None]:
    """None stands for a side of any length."""
    return [
        dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim
    ]


def _check_sizes(model: ModelProto) -> None:
    """A small file can ask for a huge tensor, which onnxruntime would make while it loads."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    shapes = [*map(sides_of, parts_in(model, ValueInfoProto))]
    shapes += [
        t.dims for kind in (TensorProto, onnx.SparseTensorProto) for t in parts_in(model, kind)
    ]
    largest = max(math.prod(side or 1 for side in shape) for shape in shapes)
    require(
        largest <= _MOST_VALUES,
        f"it has a tensor of {largest:,} values, and the limit is {_MOST_VALUES:,}",
    )


def _span(tensor: TensorProto, path: Path) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    source = (path.parent / location).resolve()
    # In a download cache, the model and its data are links into the same other folder.
    homes = (path.parent.resolve(), path.resolve().parent)
    require(
        ".." not in location.parts and any(map(source.is_relative_to, homes)),
        f"it points to data outside its folder, at {str(location)!r}",
    )
    require(source.is_file(), f"its weights, in {str(location)!r}, are not beside it")
    size, offset = source.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    require(0 <= offset <= offset + length <= size, f"{str(location)!r} is cut short")
    return source, offset, length
