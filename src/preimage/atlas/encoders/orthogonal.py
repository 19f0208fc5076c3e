"""A network of orthogonal matrices and absolute values, through which no L2 distance grows.

Activations are `[features, N]`, so each layer is one gather of rows and one matrix product.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.atlas.charts import UNIT_ROUNDOFF
from preimage.atlas.encoders.base import GREY, Encoder, descend_to, in_batches
from preimage.errors import require
from preimage.runtime.kernels import linear
from preimage.threats import L2

_FIRST_GRID = 16
_FOLDED_ONE_IN = 4
_MOST_ACTIVATIONS = 10_000_000
_DESCENT_STEPS = 12


class Fold(nn.Module):
    """At each place: gather a block, apply `weight`, and fold the first outputs at `-bias`."""

    order: Tensor

    def __init__(self, blocks: Tensor, width: int) -> None:
        """`blocks [inputs, ...]` numbers the features that meet at each place, each just once."""
        super().__init__()
        weight = torch.eye(width, len(blocks))
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(math.ceil(width / _FOLDED_ONE_IN)))
        self.register_buffer("order", blocks.flatten(), persistent=False)
        self.places = blocks[0].numel()

    def forward(self, x: Tensor) -> Tensor:
        blocks = x.index_select(0, self.order).view(self.weight.shape[1], -1)
        y, count = linear(self.weight, blocks.T), len(self.bias)
        y = torch.cat([(y[:count] + self.bias[:, None]).abs(), y[count:]])
        return y.view(len(self.weight) * self.places, -1)


class Orthogonal(nn.Module, Encoder):
    """Stages that each halve the grid and then mix neighbours, followed by dense folds."""

    kind, carries = "orthogonal", (L2,)

    def __init__(
        self,
        shape: Sequence[int],
        widths: Sequence[int],
        depths: Sequence[int],
        dense: Sequence[int],
    ) -> None:
        super().__init__()
        self.shape, self.widths, self.depths, self.dense = shape, widths, depths, dense
        channels, *sides = shape
        patch = max(2, math.ceil(math.sqrt(math.prod(sides)) / _FIRST_GRID))
        extra = [-side % (patch * 2 ** len(widths)) for side in sides]
        self.padding = [part for more in extra[::-1] for part in (more // 2, more - more // 2)]
        grid = _numbered(channels, sides[0] + extra[0], sides[1] + extra[1])
        folds = []

        def fold(blocks: Tensor, width: int) -> Tensor:
            folds.append(Fold(blocks, width))
            return _numbered(width, *blocks.shape[1:])

        for width, depth in zip(widths, depths, strict=True):
            grid = fold(functional.pixel_unshuffle(grid, 2 if folds else patch), width)
            for index in range(depth):
                rolled = grid.roll([(-1) ** index] * 2, (1, 2))
                mixed = fold(functional.pixel_unshuffle(rolled, 2), 4 * width)
                grid = functional.pixel_shuffle(mixed, 2)
        for width in dense:
            grid = fold(grid.flatten(), width)
        self.layers = nn.Sequential(*folds)
        self.register_load_state_dict_post_hook(Orthogonal._forget_bounds)

    @property
    def folds(self) -> list[Fold]:
        return cast(list[Fold], list(self.layers))

    def columns(self, x: Tensor) -> Tensor:
        """The first layer's input. Only padding with a constant keeps distances as they are."""
        return functional.pad(x - GREY, self.padding).flatten(1).T.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return in_batches(lambda part: self.layers(self.columns(part)).T, x)

    @cached_property
    def _norms(self) -> list[float]:
        """Each matrix's largest singular value, which is never exactly 1."""
        weights = (fold.weight.detach().cpu().double() for fold in self.folds)
        grams = (w @ w.T if len(w) <= w.shape[1] else w.T @ w for w in weights)
        return [float(torch.linalg.eigvalsh(gram)[-1]) ** 0.5 * (1 + 1e-9) for gram in grams]

    def _forget_bounds(self, _: object) -> None:
        vars(self).pop("_norms", None)

    @property
    def slope(self) -> float:  # type: ignore[override]
        return math.prod(self._norms)

    @property
    def rounding(self) -> float:  # type: ignore[override]
        """For any image in [0, 1]. docs/proofs.md has the model of rounding."""
        length = GREY * math.sqrt(math.prod(self.shape))
        error = UNIT_ROUNDOFF * length
        for fold, norm in zip(self.folds, self._norms, strict=True):
            length = norm * length + float(fold.bias.detach().norm()) * math.sqrt(fold.places)
            error = norm * error + (math.sqrt(fold.weight.shape[1]) + 2) * UNIT_ROUNDOFF * length
        return error

    def images(self, features: Tensor, labels: Tensor, start: Tensor | None) -> Tensor:
        """Descends ½‖E(x) − features‖², whose slope of at most 1 makes whole steps safe."""
        return descend_to(self, features, start, self.shape, _DESCENT_STEPS, lambda slope, _: slope)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        names = "shape", "widths", "depths", "dense"
        return {name: list(vars(self)[name]) for name in names}, self.state_dict()

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        encoder = cls(**settings)
        encoder.load_state_dict(tensors)
        return encoder


def _numbered(*shape: int) -> Tensor:
    count = math.prod(shape)
    require(count <= _MOST_ACTIVATIONS, "the images are too large for the orthogonal encoder")
    return torch.arange(count).view(shape)
