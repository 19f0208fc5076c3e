"""A float copy of a model that PyTorch has quantised, to take gradients from."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from preimage.attacks.approximations import graft
from preimage.targets.calls import Model, scores_of
from preimage.targets.target import Target, unused_copy

_OPERATIONS: dict[str, Any] = {
    "quantize_per_tensor": lambda x, *_: x,
    "dequantize": lambda x: x,
    "add": lambda a, b, *_: a + b,
    "add_relu": lambda a, b, *_: (a + b).relu(),
    "mul": lambda a, b, *_: a * b,
    "cat": lambda parts, dim=0, *_, **__: torch.cat(parts, dim),
    "hardswish": lambda x, *_: functional.hardswish(x),
}


class _InFloats(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, place = getattr(func, "__name__", ""), getattr(func, "__module__", None) or ""
        if name in _OPERATIONS and ("quantize" in name or place.endswith("quantized")):
            named = {key: value for key, value in (kwargs or {}).items() if key == "dim"}
            return _OPERATIONS[name](*args, **named)
        return func(*args, **(kwargs or {}))


def _float_forward(layer: Any) -> Any:
    weight, bias = layer.weight().dequantize(), layer.bias()
    # Quantising clips a layer's output to its range, which is also how a fused ReLU is done.
    is_static = "dynamic" not in type(layer).__module__
    low = -layer.scale * layer.zero_point if is_static else -torch.inf
    low = 0 if "ReLU" in type(layer).__name__ else low

    def forward(x: Tensor) -> Tensor:
        if weight.dim() == 2:
            return functional.linear(x, weight, bias).clamp(min=low)
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        return functional.conv2d(x, weight, bias, *options).clamp(min=low)

    return forward


def _is_quantised(layer: nn.Module) -> bool:
    return ".quantized." in type(layer).__module__ and callable(getattr(layer, "weight", None))


def dequantised(target: Target) -> Model | None:
    """`target`'s own scores, with the gradient of its float copy. None if it is not quantised."""
    if not any(map(_is_quantised, target.module.modules())):
        return None
    if (module := unused_copy(target.module)) is None:
        return None
    twin = copy.copy(target)
    twin.module, twin.limit = module, torch.inf
    for layer in filter(_is_quantised, module.modules()):
        layer.forward = _float_forward(layer)

    def call(x: Tensor) -> Tensor:
        scores = scores_of(target, x)
        if not x.requires_grad:
            return scores
        with _InFloats():
            return graft(scores, twin(x))

    return call
