"""The operators that are a network's layers: convolution, pooling, normalisation and products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from preimage.runtime.kernels import linear
from preimage.targets.onnx.shapes import pad
from preimage.targets.onnx.steps import Ints, Operator, ints

Sides = Sequence[int]


def _window(
    x: Tensor,
    kernel_shape: Sides,
    strides: Sides = (),
    pads: Sides = (),
    dilations: Sides = (),
    auto_pad: str = "NOTSET",
) -> tuple[Sides, Sides, list[int], list[int]]:
    """The strides, the dilations, and the padding before and after each spatial axis."""
    rank = x.dim() - 2
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    if not auto_pad.startswith("SAME"):
        return strides, dilations, list(pads[:rank]), list(pads[rank:])
    totals = [
        max(0, (size - 1) // stride * stride + (kernel - 1) * dilation + 1 - size)
        for size, kernel, stride, dilation in zip(
            x.shape[2:], kernel_shape, strides, dilations, strict=True
        )
    ]
    less, more = [total // 2 for total in totals], [-(-total // 2) for total in totals]
    return strides, dilations, *((less, more) if auto_pad == "SAME_UPPER" else (more, less))


def _padded(x: Tensor, before: Sides, after: Sides, value: float = 0) -> Tensor:
    return pad(x, [*before, *after], value, range(2, x.dim()))


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **window: Any
) -> Tensor:
    window["kernel_shape"] = weight.shape[2:]
    strides, dilations, before, after = _window(x, **window)
    if before != after:
        x, before = _padded(x, before, after), [0] * len(before)
    convolve = getattr(functional, f"conv{len(before)}d")
    return convolve(x, weight, bias, strides, before, dilations, group)


def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Sides | int = 0,
    **window: Any,
) -> Tensor:
    window["kernel_shape"] = weight.shape[2:]
    strides, dilations, before, _ = _window(x, **window)
    convolve = getattr(functional, f"conv_transpose{len(before)}d")
    return convolve(x, weight, bias, strides, before, output_padding, group, dilations)


def _torch_can_pad(before: Sides, after: Sides, kernel: Sides) -> bool:
    return before == after and all(2 * p <= k for p, k in zip(before, kernel, strict=True))


def _max_pool(
    x: Tensor, kernel_shape: Sides, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Tensor:
    strides, dilations, before, after = _window(x, kernel_shape, **window)
    if not _torch_can_pad(before, after, kernel_shape):
        x, before = _padded(x, before, after, -math.inf), [0] * len(before)
    pool = getattr(functional, f"max_pool{len(before)}d")
    return pool(x, kernel_shape, strides, before, dilations, bool(ceil_mode))


def _average_pool(
    x: Tensor, kernel_shape: Sides, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    strides, _, before, after = _window(x, kernel_shape, **window)
    function = getattr(functional, f"avg_pool{len(before)}d")
    pool = partial(function, kernel_size=kernel_shape, stride=strides, ceil_mode=bool(ceil_mode))
    if _torch_can_pad(before, after, kernel_shape):
        return pool(x, padding=before, count_include_pad=bool(count_include_pad))
    counted = _padded(torch.ones(1, 1, *x.shape[2:]), before, after, count_include_pad)
    return pool(_padded(x, before, after)) / pool(counted)


def _resize(
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Ints | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    antialias: int = 0,
    **_: Any,
) -> Tensor:
    options: dict[str, Any] = {"size": ints(sizes)[-2:]}
    if not options["size"]:
        # The first version of the operator has no region.
        factors: Any = region if scales is None else scales
        options = {"scale_factor": factors.tolist()[-2:]}
    if mode == "nearest":
        mode += "" if coordinate_transformation_mode == "asymmetric" else "-exact"
    else:
        mode = f"bi{mode}"
        options["align_corners"] = coordinate_transformation_mode == "align_corners"
    return functional.interpolate(x, mode=mode, antialias=bool(antialias), **options)


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    **_: int,
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: int = 0,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale
    )


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    multiply: Operator = torch.matmul,
) -> Tensor:
    product = multiply(a.T if transA else a, b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product.add(c, alpha=beta)


def _fast_product(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() != 2:
        return a @ b
    return linear(a.reshape(-1, len(b)), b.T).view(*a.shape[:-1], b.shape[1])


FAST_PRODUCTS: dict[str, Operator] = {
    "MatMul": _fast_product,
    "Gemm": partial(_gemm, multiply=_fast_product),
}
"""These do not run under `vmap`."""

OPERATORS: dict[str, Operator] = {
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.dim())), keepdim=True),
    "Resize": _resize,
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: (
        functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.group_norm(
        x.contiguous(), x.shape[1], scale, bias, epsilon
    ),
    "GroupNormalization": lambda x, scale, bias, num_groups, epsilon=1e-5, **_: (
        functional.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)
    ),
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=1e-5, **_: functional.rms_norm(
        x, list(x.shape[axis:]), scale, epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: functional.local_response_norm(
        x.contiguous(), size, alpha, beta, bias
    ),
    "Attention": _attend,
    "MatMul": torch.matmul,
    "Gemm": _gemm,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
}
