"""Quantised operators. Levels are held as floats, and gradients pass straight through rounding."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from preimage.targets.onnx.steps import Operator, Step

_SIGNED_OUTPUTS = {3: torch.int8, 5: torch.int16, 4: torch.uint16}
# The last levels reach this far out, so that a black or white pixel keeps its gradient.
_EDGE = 0.49


def rounded(x: Tensor) -> Tensor:
    """Rounds `x` in place, behind the back of autograd."""
    x.detach().round_()
    return x


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """One number, or one for each index of that axis of x."""
    sides = [-1, *[1] * (x.dim() - 1 - axis % x.dim())] if values.numel() > 1 else []
    return values.float().reshape(sides)


def _quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    output_dtype: int = 0,
    **_: int,
) -> Tensor:
    if zero is None:
        zero = x.new_zeros((), dtype=_SIGNED_OUTPUTS.get(output_dtype, torch.uint8))
    limits = torch.iinfo(zero.dtype)
    levels = torch.addcdiv(_along(zero, axis, x), x, _along(scale, axis, x))
    # Quantisers fold a ReLU into this clamp, so it must stop the gradient.
    return rounded(functional.hardtanh(levels, limits.min - _EDGE, limits.max + _EDGE))


def _snap(x: Tensor, scale: Tensor, zero: Tensor, **attributes: int) -> Tensor:
    """Quantise and dequantise, in a third of the time."""
    if scale.numel() > 1:
        return _dequantise(_quantise(x, scale, zero, **attributes), scale, zero, **attributes)
    limits, step, offset = torch.iinfo(zero.dtype), float(scale), int(zero)
    low, high = limits.min - _EDGE - offset, limits.max + _EDGE - offset
    x = functional.hardtanh(x, low * step, high * step)
    x.detach().div_(step).round_().mul_(step)
    return x


def _dequantise(
    x: Tensor, scale: Tensor | None, zero: Tensor | None = None, axis: int = 1, **_: int
) -> Tensor:
    x = x.float() if zero is None else x - _along(zero, axis, x)
    return x if scale is None else x * _along(scale, axis, x)


def _quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    scale = ((high - low) / 255).clamp(min=1e-30)
    zero = (-low / scale).round()
    return rounded(x / scale + zero), scale, zero


OPERATORS: dict[str, Operator] = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "QuantizeAndDequantize": _snap,
}


def fuse(steps: Iterable[Step]) -> Iterator[Step]:
    """Join each dequantisation to the quantisation that it undoes."""
    quantisers: dict[str, Step] = {}
    for step in steps:
        if step.operator == "QuantizeLinear" and len(step.inputs) == 3 and all(step.inputs):
            quantisers[step.outputs[0]] = step
        source = quantisers.get(step.inputs[0]) if step.operator == "DequantizeLinear" else None
        if source and source.inputs[1:] == step.inputs[1:]:
            step = Step("QuantizeAndDequantize", source.inputs, step.outputs, source.attributes)
        yield step


def expand(step: Step) -> Iterator[Step]:
    """An operator on integers as a float one between conversions, which constants then skip."""
    given, (result, *_) = [*step.inputs, *[""] * 9], step.outputs
    attributes = {k: v for k, v in step.attributes.items() if k != "opset"}
    operator, bias = step.operator.removeprefix("QLinear"), ""
    output: Sequence[str]
    match step.operator:
        case "ConvInteger" | "MatMulInteger":
            operator, output = operator.removesuffix("Integer"), [""]
            operands = [[given[0], "", given[2]], [given[1], "", given[3]]]
        case "QLinearConv" | "QLinearMatMul" | "QLinearAdd" | "QLinearMul":
            operands, output, bias = [given[:3], given[3:6]], given[6:8], given[8]
        case "QGemm":
            operator, operands = "Gemm", [given[:3], given[3:6]]
            bias, output = given[6], given[7:9]
            attributes["beta"] = attributes.get("alpha", 1.0)
        case "QLinearConcat":
            output = given[:2]
            operands = [given[start : start + 3] for start in range(2, len(step.inputs), 3)]
        case "QLinearWhere":
            operands, output = [given[1:4], given[4:7]], given[7:9]
        case name if name.startswith("QLinear") and not attributes.pop("channels_last", 0):
            operands, output = [given[:3]], given[3:5]
        case _:
            yield step
            return
    if bias:
        yield Step("Mul", [given[1], given[4]], [f"{result}:scale"])
        operands.append([bias, f"{result}:scale"])
    names = [f"{result}:{index}" for index in range(len(operands))]
    # Weights have one scale for each output channel.
    axis = 0 if operator == "Conv" or attributes.get("transB") else -1
    for operand, name in zip(operands, names, strict=True):
        yield Step("DequantizeLinear", operand, [name], {"axis": axis})
    names = [given[0], *names] if operator == "Where" else names
    yield Step(operator, names, [f"{result}:float" if output[0] else result], attributes)
    if output[0]:
        yield Step("QuantizeLinear", [f"{result}:float", *output], [result])
