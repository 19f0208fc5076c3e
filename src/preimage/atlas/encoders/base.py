"""What images pass through before they meet the charts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from preimage.runtime.kernels import full_precision
from preimage.threats import Threat

GREY = 0.5
_BATCH_SIZE = 64


class Encoder(ABC):
    """Maps images to features, and a threat around an image to a ball or a box around those.

    An encoder with weights is also an `nn.Module`.
    """

    kind: ClassVar[str]
    """Its name in a model file."""
    is_pixelwise: ClassVar[bool] = False
    """Whether each feature lies in [0, 1], and rises with one pixel's value alone."""
    carries: ClassVar[tuple[type[Threat], ...]] = ()
    """The threats that it maps to a ball or a box. A pixelwise encoder carries every threat."""
    slope: float
    """The most that an L2 distance grows by, if it carries L2."""
    rounding = 0.0
    """The most that rounding moves the features of an image, in L2."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """The features of images `[N, C, H, W]`: `[N, D]`, or images again if it is pixelwise."""

    def box(self, x: Tensor, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        """The centre and half-widths of a box around the features, if it carries L∞."""
        raise NotImplementedError

    @abstractmethod
    def images(self, features: Tensor, labels: Tensor, start: Tensor | None) -> Tensor:
        """Images `[N, C, H, W]` that stand for `features` of the classes `labels [N]`.

        Where many would do, it takes those near the images `start`.
        """

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its settings, ready for JSON, and its tensors."""

    @classmethod
    @abstractmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """From what `stored` gave."""


def in_batches(network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`network` at full precision, on parts of `inputs [N, C, H, W]` that stay in the cache."""
    if torch.compiler.is_compiling():
        return network(*inputs)
    # oneDNN keeps a kernel for each shape, so only a few sizes of batch are used.
    count = len(inputs[0])
    padding = [0] * 7 + [{0: 8, 1: 0}.get(count, -count % 8)]
    parts = [(functional.pad(x, padding) if any(padding) else x).split(_BATCH_SIZE) for x in inputs]
    with full_precision(inputs[0].device):
        return torch.cat([network(*part) for part in zip(*parts, strict=True)])[:count]


def descend_to(
    encoder: Encoder,
    features: Tensor,
    start: Tensor | None,
    shape: Sequence[int],
    steps: int,
    move: Callable[[Tensor, int], Tensor],
) -> Tensor:
    """Images that lower ½‖E(x) − features‖², from `start` or else from grey.

    `move` turns the gradient and the number of a step into that step.
    """
    with torch.inference_mode(False), torch.enable_grad():
        wanted = features.clone()
        x = wanted.new_full((len(wanted), *shape), GREY) if start is None else start
        for index in range(steps):
            reached = encoder(x := x.clone().requires_grad_())
            (slope,) = torch.autograd.grad(reached, x, reached.detach() - wanted)
            x = (x.detach() - move(slope, index)).clamp(0, 1)
    return x
