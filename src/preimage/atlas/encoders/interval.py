"""A convolutional network that carries a box around an image to a box around its features."""

import math
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from preimage.atlas.charts import UNIT_ROUNDOFF
from preimage.atlas.encoders.base import Encoder, descend_to, in_batches
from preimage.errors import require
from preimage.runtime.kernels import convolution, linear
from preimage.threats import L1, L2, Linf

_MOST_WEIGHTS = 100_000_000
_DESCENT_STEPS, _FIRST_STEP = 40, 0.08
# Covers values too small for float32.
_UNDERFLOW = 1e-30


class Layer(nn.Module):
    """A convolution, or without a `stride` a dense layer. A ReLU follows it."""

    def __init__(self, shape: Sequence[int], stride: int = 0, padding: Sequence[int] = ()) -> None:
        super().__init__()
        require(math.prod(shape) <= _MOST_WEIGHTS, "the images are too large for this encoder")
        layout = torch.channels_last if stride else torch.contiguous_format
        self.weight = nn.Parameter(torch.zeros(*shape).contiguous(memory_format=layout))
        self.bias = nn.Parameter(torch.zeros(shape[0]))
        self.stride, self.padding = stride, padding

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.stride:
            return convolution(x, weight, bias, self.stride, self.padding)
        return linear(x.permute(0, 2, 3, 1).flatten(1), weight, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight, self.bias).relu_()

    def box(self, total: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        """From the sum and the difference of the inputs' upper and lower ends, to the outputs'.

        The box grows by the worst-case rounding of this pass and of any forward pass within it.
        """
        slack, half = 3 * (self.weight[0].numel() + 8) * UNIT_ROUNDOFF, self.weight / 2
        centre = self.product(total, half, self.bias)
        span, floor = span.add_(total, alpha=slack), slack * self.bias.abs() + _UNDERFLOW
        widths = self.product(span, half.abs_().mul_(1 + slack), floor)
        high, low = (centre + widths).relu_(), centre.sub_(widths).relu_()
        return torch.add(high, low, out=widths), high.sub_(low)


class Interval(nn.Module, Encoder):
    """Ramps that split each pixel's range, then convolutions, then one dense layer."""

    # A ball in L1 or L2 lies within the box of the same radius.
    kind, carries = "interval", (Linf, L2, L1)

    def __init__(
        self, shape: Sequence[int], ramps: int, convolutions: Sequence[Sequence[int]], features: int
    ) -> None:
        """Each of `convolutions` is a width, a kernel's side and a stride."""
        super().__init__()
        self.shape, self.ramps = shape, ramps
        self.convolutions, self.features = convolutions, features
        channels, sides, layers = shape[0] * ramps, shape[1:], []
        for width, kernel, stride in convolutions:
            padding = [(-side % stride + kernel - stride + 1) // 2 for side in sides]
            layers.append(Layer((width, channels, kernel, kernel), stride, padding))
            padded = (side + 2 * more for side, more in zip(sides, padding, strict=True))
            channels, sides = width, [(side - kernel) // stride + 1 for side in padded]
        self.network = nn.Sequential(*layers, Layer((features, channels * math.prod(sides))))

    @property
    def layers(self) -> list[Layer]:
        return cast(list[Layer], list(self.network))

    def ramped(self, x: Tensor) -> Tensor:
        """The first layer's input. Each value rises with one pixel, also after rounding."""
        steps = torch.arange(self.ramps, device=x.device).view(-1, 1, 1)
        ramps = (x[:, :, None] * self.ramps - steps).clamp(0, 1).flatten(1, 2)
        return ramps.contiguous(memory_format=torch.channels_last)

    def first_box(self, x: Tensor, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        """The sum and the difference of the ends of the first layer's input."""
        high, low = self.ramped(x + radius), self.ramped(x - radius)
        return high + low, high - low

    def forward(self, x: Tensor) -> Tensor:
        return in_batches(lambda part: self.network(self.ramped(part)), x)

    @torch.no_grad()
    def box(self, x: Tensor, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        def through(part: Tensor, radii: Tensor) -> Tensor:
            ends = self.first_box(part, radii)
            for layer in self.layers:
                ends = layer.box(*ends)
            return torch.stack(ends, 1)

        # The allowances cover the rounding of x ± radius, and of the last sum and difference.
        radii = (x.new_zeros(len(x)) + radius + 4 * UNIT_ROUNDOFF).view(-1, 1, 1, 1)
        centre, widths = in_batches(through, x, radii).div_(2).unbind(1)
        return centre, widths + 4 * UNIT_ROUNDOFF * centre

    def images(self, features: Tensor, labels: Tensor, start: Tensor | None) -> Tensor:
        """Descends ‖E(x) − features‖², by steps that shrink to nothing."""

        def move(slope: Tensor, index: int) -> Tensor:
            size = slope.square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-20
            return _FIRST_STEP * (1 - index / _DESCENT_STEPS) * (slope / size)

        return descend_to(self, features, start, self.shape, _DESCENT_STEPS, move)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        names = "shape", "ramps", "convolutions", "features"
        return {name: vars(self)[name] for name in names}, self.state_dict()

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        encoder = cls(**settings)
        encoder.load_state_dict(tensors)
        return encoder
