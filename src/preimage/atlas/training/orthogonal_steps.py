"""What makes an orthogonal encoder quick to train: a lean backward pass, and its optimiser."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from preimage.atlas.encoders.orthogonal import Orthogonal
from preimage.runtime.kernels import fast_dtype, linear

# The last three quintic steps of a Newton–Schulz schedule for Muon (Cesista, You et al., 2025).
_WHITENING = ((3.95, -6.30, 2.64), (3.74, -5.59, 2.30), (2.88, -3.14, 1.20))
_MOMENTUM = 0.9
_STEPS_BETWEEN_RETRACTIONS = 4


class _Fold(torch.autograd.Function):
    """`Fold.forward` in place. Autograd would copy the activations five more times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, order: Tensor) -> Tensor:
        blocks, weight = x.index_select(0, order).view(weight.shape[1], -1), weight.to(x)
        y = _product(weight, blocks)
        folded = y[: len(bias)].add_(bias.to(x)[:, None])
        ctx.save_for_backward(blocks, weight, folded.sign(), order)
        folded.abs_()
        return y.view(-1, x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        blocks, weight, signs, order = ctx.saved_tensors
        for_y, for_x = grad.contiguous().view(len(weight), -1), None
        for_bias = for_y[: len(signs)].mul_(signs).sum(1)
        if ctx.needs_input_grad[0]:
            back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)).to(order))
            for_x = _product(weight.T, for_y).view(len(order), -1).index_select(0, back)
        return for_x, _product(for_y, blocks.T), for_bias, None


def _product(left: Tensor, right: Tensor) -> Tensor:
    return linear(left, right.T) if left.dtype == torch.float32 else left @ right


def training_features(encoder: Orthogonal, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`encoder(x)`, computed in `dtype`."""
    columns = encoder.columns(x).to(dtype)
    for fold in encoder.folds:
        columns = _Fold.apply(columns, fold.weight, fold.bias, fold.order)
    return columns.T.float().contiguous()


class OrthogonalDescent(torch.optim.Optimizer):
    """Muon's whitened momentum, along the manifold of matrices with orthonormal rows or columns."""

    def __init__(self, weights: Iterable[Tensor], rate: float) -> None:
        super().__init__(weights, {"lr": rate, "steps": 0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        group["steps"] += 1
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            ahead = weight.grad.lerp_(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            dtype = fast_dtype(weight.device)
            rows, gradient = _wide(weight.to(dtype)), _wide(ahead.to(dtype))
            turn = _product(gradient, rows.T)
            if rows.shape[0] == rows.shape[1]:
                direction = _product(_whitened(turn - turn.T), rows)
            else:
                direction = _whitened(gradient - _product((turn + turn.T) / 2, rows))
            _wide(weight).add_(direction, alpha=-group["lr"])
            if group["steps"] % _STEPS_BETWEEN_RETRACTIONS == 0:
                retract(weight, dtype)


def retract(weight: Tensor, dtype: torch.dtype) -> None:
    """One Newton step towards the nearest orthogonal matrix. The small correction is in `dtype`."""
    rows = _wide(weight.detach())
    excess = linear(rows.contiguous(), rows)
    excess.diagonal().sub_(1)
    rows.add_(_product(excess.to(dtype), rows.to(dtype)), alpha=-0.5)


def _wide(matrix: Tensor) -> Tensor:
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T


def _whitened(matrix: Tensor) -> Tensor:
    """`matrix`, with all but its least singular values brought near to 1."""
    matrix = matrix / (matrix.norm() + 1e-20)
    for index, (first, third, fifth) in enumerate(_WHITENING):
        gram = _product(matrix, matrix.T)
        if not index:
            # A tighter bound on the largest singular value, which saves one step.
            size = gram.norm() + 1e-20
            gram, matrix = gram / size, matrix / size.sqrt()
        factor = _product(gram, gram).mul_(fifth).add_(gram, alpha=third)
        matrix = _product(factor, matrix).add_(matrix, alpha=first)
    return matrix
