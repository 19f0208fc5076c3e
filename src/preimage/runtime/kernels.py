"""The fastest matrix products that this processor offers."""

import copy
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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


class _Shortcuts:
    """Keeps TF32 and bfloat16 products off. The switches are global, so threads share a count."""

    def __init__(self) -> None:
        self.lock, self.users, self.undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            if hasattr(torch.backends.mkldnn, "matmul"):
                onednn: Any = torch.backends.mkldnn
                for switch in (onednn.matmul, onednn.conv, torch.backends.cuda.matmul):
                    # A switch reads as what it inherits, so "none" is off at every level.
                    if switch.fp32_precision not in ("ieee", "none"):
                        self.undo.callback(self._restore, switch, switch.fp32_precision)
                        switch.fp32_precision = "ieee"
            # Before PyTorch 2.9 there is one switch for all devices.
            elif (before := torch.get_float32_matmul_precision()) != "highest":
                self.undo.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.undo.close()

    @staticmethod
    def _restore(switch: Any, precision: str) -> None:
        # An inherited value must go on following the switch that it came from.
        switch.fp32_precision = "none"
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision


_WITHOUT_SHORTCUTS = _Shortcuts()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A context without autocast, TF32 or any other shortcut that the caller has switched on."""
    is_cast = torch.is_autocast_enabled(device.type)
    with (
        _WITHOUT_SHORTCUTS,
        torch.autocast(device.type, enabled=False) if is_cast else nullcontext(),
    ):
        yield


@cache
def is_exact(device: torch.device, product: Callable[..., Tensor] = functional.linear) -> bool:
    """Whether a float32 `product` keeps all its bits. Environment variables can override that."""
    with full_precision(device):
        values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device=device)
        return torch.equal(product(values, torch.eye(256).to(values), None), values)


def eigh(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The rising eigenvalues and the eigenvectors of `gram [..., D, D]`, which may be singular."""
    # In float32, or on blocks of zeros, LAPACK can underflow and return NaN without an error.
    precise = gram.cpu().double()
    ridge = 1e-9 * precise.diagonal(0, -2, -1).sum(-1, keepdim=True) + 1e-30
    values, vectors = torch.linalg.eigh(precise + ridge[..., None] * torch.eye(gram.shape[-1]))
    return (values - ridge).clamp(min=0).to(gram), vectors.to(gram)


def parse_device(device: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError):
        raise Error(f"the device {str(device)!r} is not available: use cpu, cuda or auto") from None


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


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
            _product(grad, weight.T) if for_x else None,
            _product(grad.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x [M, K] @ weight [N, K].T + bias`, at the precision of its arguments."""
    if torch.compiler.is_compiling() or (rows := x.shape[0]) < _ONEDNN_MIN_ROWS or not x.is_cpu:
        return functional.linear(x, weight, bias)
    # oneDNN caches a kernel of 0.6 MB for each shape, and proofs make new shapes without end. Its
    # own limit is for the whole process, so the rows are padded to eight sizes an octave instead.
    padding = -rows % max(8, 2 ** rows.bit_length() // 16)
    if not padding or weight.requires_grad:
        return _product(x, weight, bias)
    return _product(torch.cat([x, x[:padding].detach()]), weight, bias)[:rows]


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's public calls reach only half of oneDNN's float32 speed on AMD."""
    is_plain = x.dtype == torch.float32 and weight.numel() and not torch.is_autocast_enabled("cpu")
    if not (is_plain and _has_onednn() and is_exact(x.device, _onednn_linear)):
        return functional.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return _OneDnnLinear.apply(x, weight, bias)
    return _onednn_linear(x, weight, bias)


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Sequence[int]
) -> Tensor:
    """`conv2d`, in float32 as plain sums of products, whose rounding a proof can bound.

    cuDNN and NNPACK may instead choose TF32, Winograd's method or a Fourier transform.
    """
    if torch.compiler.is_compiling() or x.dtype != torch.float32:
        return functional.conv2d(x, weight, bias, stride, list(padding))
    if x.is_cpu and _has_onednn() and is_exact(x.device, _onednn_linear):
        return torch.mkldnn_convolution(x, weight, bias, padding, [stride] * 2, [1, 1], 1)
    padded = functional.pad(x, [padding[1]] * 2 + [padding[0]] * 2)
    windows = padded.unfold(2, weight.shape[2], stride).unfold(3, weight.shape[3], stride)
    return functional.linear(windows.movedim(1, 3).flatten(3), weight.flatten(1), bias).movedim(
        3, 1
    )


def distances(queries: Tensor, points: Tensor) -> Tensor:
    """Squared distances `[Q, P]`, less each query's own squared length."""
    return linear(queries, -2 * points, points.square().sum(1))


def nearest_other(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The least of the `distances` from query i to the points but point i, and its index."""
    least, index = distances(queries, points).fill_diagonal_(torch.inf).min(1)
    return least, index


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
