"""The fastest matrix products that this processor offers."""

import copy
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from preimage.errors import Error

# Below this many rows, oneDNN's set-up costs more than its kernel saves.
_ONEDNN_MIN_ROWS = 16


@cache
def _has_onednn() -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and bool(torch.backends.mkldnn.is_available())


@cache
def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; emulated, it is up to 100 times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and _has_onednn() and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def low_precision(device: torch.device) -> Iterator[None]:
    """A context in which matrix products run in `fast_dtype`."""
    try:
        with torch.autocast(device.type, torch.bfloat16, fast_dtype(device) == torch.bfloat16):
            yield
    finally:
        # Inside another autocast block, even a disabled one, PyTorch would keep stale weights.
        torch.clear_autocast_cache()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A context without autocast, TF32 or any other shortcut that the caller has switched on."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # Before PyTorch 2.9 there is one switch for all devices.
    switch = getattr(backend, "matmul", None)
    has_own_switch = hasattr(switch, "fp32_precision")
    if has_own_switch:
        before, exact = switch.fp32_precision, "ieee"  # type: ignore[union-attr]
        choose: Any = partial(setattr, switch, "fp32_precision")
    else:
        before, exact = torch.get_float32_matmul_precision(), "highest"
        choose = torch.set_float32_matmul_precision
    if before in (exact, "none") and not torch.is_autocast_enabled(device.type):
        yield
        return
    choose(exact)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        choose(before)


def parse_device(device: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError):
        raise Error(f"the device {str(device)!r} is not available: use cpu, cuda or auto") from None


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(grad, weight.T) if for_x else None,
            linear(grad.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x [M, K] @ weight [N, K].T + bias`, at the precision of its arguments.

    PyTorch sends float32 products to MKL, which runs at under half of oneDNN's speed on AMD.
    """
    if (
        torch.compiler.is_compiling()
        or x.shape[0] < _ONEDNN_MIN_ROWS
        or x.dtype != torch.float32
        or not (x.is_cpu and _has_onednn() and weight.numel())
        or torch.is_autocast_enabled("cpu")
    ):
        return torch.nn.functional.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        product: Tensor = _OneDnnLinear.apply(x, weight, bias)
        return product
    return _onednn_linear(x, weight, bias)


class Linear(torch.nn.Linear):
    """`nn.Linear` for inputs `[M, K]`, on the kernels above."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class InPrecision(torch.nn.Module):
    """A frozen copy of a conditional network in another precision, which takes the usual inputs."""

    def __init__(self, network: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.network = copy.deepcopy(network).to(dtype).requires_grad_(False)
        self.dtype = dtype

    def forward(self, values: Tensor, labels: Tensor) -> Any:
        return self.network(values.to(self.dtype), labels)
