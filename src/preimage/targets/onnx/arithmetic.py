"""The operators that work on each value, or reduce along axes."""

from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from preimage.targets.onnx.steps import Ints, Operator, ints

Limit = Tensor | float | None

_SAME_NAME = "Abs Neg Exp Log Sqrt Reciprocal Erf Sin Cos Tanh Sigmoid Relu Floor Ceil Round Sign"
_SAME_NAME += " IsNaN Add Sub Mul Greater Less Where"
_REDUCTIONS: dict[str, Operator] = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "Max": torch.amax,
    "Min": torch.amin,
    "LogSumExp": torch.logsumexp,
    "Prod": lambda x, axes, keep: reduce(lambda v, a: v.prod(a, keep), sorted(axes)[::-1], x),
    "SumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
    "L1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "L2": lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep),
}


def _reduce(
    function: Operator,
    x: Tensor,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if noop_with_empty_axes and not ints(axes):
        return x
    return function(x, [axis % x.dim() for axis in ints(axes) or range(x.dim())], bool(keepdims))


def _clip(x: Tensor, min: Limit = None, max: Limit = None) -> Tensor:
    if not x.is_floating_point():
        return x.clamp(min, max)  # type: ignore[arg-type]
    low, high = -torch.inf if min is None else min, torch.inf if max is None else max
    # Unlike `hardtanh`, this keeps the gradient of a pixel that lies exactly at a limit.
    return x.clamp(float(low), float(high))


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-6 and beta == 0.5:
        return functional.hardsigmoid(x)
    return functional.hardtanh(alpha * x + beta, 0, 1)


def _softmax(function: Operator, x: Tensor, axis: int = -1, from_axis: int | None = None) -> Tensor:
    """Before operator set 13, it spans every axis `from_axis` on."""
    if from_axis is None:
        return function(x, axis)
    return function(x.flatten(from_axis), -1).reshape(x.shape)


OPERATORS: dict[str, Operator] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("Not", "And", "Or", "Xor")},
    **{f"Reduce{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Pow": lambda a, b: a ** (b.item() if b.dim() == 0 else b),
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Mean": lambda *parts: reduce(torch.add, parts) / len(parts),
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "CumSum": lambda x, axis, **_: x.cumsum(int(axis)),
    "Clip": _clip,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.where(x > 0, slope * x),
    "Elu": functional.elu,
    "Celu": functional.celu,
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: gamma * functional.elu(x, alpha),
    "Gelu": functional.gelu,
    "BiasGelu": lambda x, bias: functional.gelu(x + bias),
    "FastGelu": lambda x, bias=0: functional.gelu(x + bias, approximate="tanh"),
    "QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "Mish": functional.mish,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": functional.hardswish,
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
}
