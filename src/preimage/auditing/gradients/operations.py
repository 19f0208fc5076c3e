"""What the audit knows about single tensor operations: which hide gradients, and their remedies."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from preimage.attacks.approximations import graft
from preimage.targets import calls
from preimage.targets.target import Target


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


LANDMARKS = _words(
    "conv1d conv2d conv3d conv_transpose2d linear matmul mm einsum batch_norm layer_norm relu gelu "
    "silu leaky_relu max_pool2d avg_pool2d adaptive_avg_pool2d flatten interpolate softmax "
    "log_softmax argmax argmin max topk"
)
"""Their inputs mark places inside a `forward` that is written without submodules."""
LEAVING = _words("numpy array tolist")
RANDOM = _words(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal "
    "uniform random exponential poisson gumbel_softmax"
)
_STEPS = _words(
    "round floor ceil trunc fix sign sgn heaviside fake_quantize_per_tensor_affine "
    "fake_quantize_per_channel_affine"
)
_COMPARISONS = _words("gt ge lt le eq ne greater less greater_equal less_equal bucketize")
_CLAMPS = _words("clamp clip clamp_min clamp_max hardtanh relu6 hardsigmoid")
_SQUASHES = _words("sigmoid tanh softmax")
_FRAGILE = _words("sin cos tan sqrt rsqrt log remainder fmod mod frac where")
_LEAK = 0.15

_TORCH = os.path.dirname(torch.__file__) + os.sep
_HERE = os.path.dirname(__file__) + os.sep
_TARGETS = os.path.dirname(calls.__file__) + os.sep

Call = Callable[..., Any]


@dataclass(frozen=True)
class Event:
    """An operation that could explain a fault."""

    rank: int
    """Lower is more telling."""
    what: str
    module: str
    line: str


def name_of(function: Call) -> tuple[str, bool]:
    """The bare name, and whether the operation works in place: `("round", True)` for `round_`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    return name.strip("_"), name.endswith("_") and not name.endswith("__")


def calling_line() -> str:
    """The line of the model's own code that is running."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, _HERE, _TARGETS)):
        if frame.f_code is Target.send.__code__:  # The model has no code of its own.
            return "its graph"
        frame = frame.f_back
    # Code that was sent to a worker has lost its file's name, but its module has not.
    file = frame.f_globals.get("__file__") or frame.f_code.co_filename
    return f"{os.path.basename(file)}:{frame.f_lineno}"


def suspicion(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> tuple[int, str] | None:
    """The rank and description of an operation that can spoil a gradient."""
    if name in LEAVING:
        return 0, f"a trip through {'Python lists' if name == 'tolist' else 'NumPy'} ({name})"
    if name in RANDOM or ("dropout" in name and kwargs.get("training", kwargs.get("train"))):
        return 9, name
    if not any(isinstance(value, Tensor) and value.requires_grad for value in args):
        return None
    if name in _STEPS or name in ("floordiv", "floor_divide") or kwargs.get("rounding_mode"):
        return 0, f"rounding ({name})"
    if name in _COMPARISONS:
        return 0, f"a comparison ({name})"
    if name == "register_hook":
        return 0, "a hook on the gradient (register_hook)"
    if name in ("detach", "data"):
        return 1, f"a cut in the graph ({name})"
    if not isinstance(result, Tensor):
        return None
    if not result.is_floating_point() and name in (
        "to",
        "type",
        "long",
        "int",
        "byte",
        "short",
        "bool",
        "argmax",
    ):
        return 0, f"a conversion to whole numbers ({name})"
    if not torch.is_grad_enabled():
        return 1, "code that runs under no_grad, or in a custom autograd Function"
    if name in _FRAGILE:
        return 2, name
    return (3, f"a saturating {name}") if name in _CLAMPS | _SQUASHES else None


def is_rewired(name: str, kwargs: dict[str, Any]) -> bool:
    others = ("detach", "data", "floordiv", "floor_divide", "register_hook")
    return name in _STEPS or name in others or bool(kwargs.get("rounding_mode"))


def rewired(name: str, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same value, with the gradient passed straight through."""
    if name == "register_hook":
        return torch.zeros(1, requires_grad=True).register_hook(args[1])
    value = function(args[0].detach().clone(), *args[1:], **kwargs)
    is_division = name in ("div", "divide", "floordiv", "floor_divide")
    return graft(value, args[0] / args[1] if is_division else args[0])


def is_softened(name: str) -> bool:
    return name in _CLAMPS or name in ("relu", "sigmoid", "tanh")


def softened(name: str, function: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The same value, with a gradient that also sees what lies beyond a flat stretch."""
    x = args[0]
    value = function(x.clone(), *args[1:], **kwargs)
    if name != "relu":
        return graft(value, value + _LEAK * x)
    own = x.detach()
    width = 0.25 * own.square().mean(tuple(range(1, x.dim())) or 0, keepdim=True).sqrt() + 1e-12
    return graft(value, x * torch.sigmoid(own / width))
