"""PixelDefend (Song et al., 2018): greedy decoding with a PixelCNN, close to the input."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.hardening.training import train_classifier
from preimage.runtime.kernels import linear
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended

_LEVELS = 256
_MARGIN = 2
_TRAINING_IMAGES = 30_000


class MaskedConvolution(nn.Conv2d):
    """Sees only what comes earlier in reading order, and unless `is_first` its own position."""

    mask: Tensor

    def __init__(self, inputs: int, outputs: int, size: int, is_first: bool) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2)
        seen = torch.arange(size * size) < size * size // 2 + (not is_first)
        self.register_buffer("mask", seen.view(size, size), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, self.weight * self.mask, self.bias, padding=self.padding)

    def taps(self) -> tuple[Tensor, Tensor]:
        """The offsets `[T, 2]` that it sees, and its weights `[outputs, T × inputs]` for them."""
        offsets = self.mask.nonzero() - len(self.mask) // 2
        return offsets, self.weight[:, :, self.mask].mT.flatten(1)


class PixelCnn(nn.Module):
    """Scores `[N, C, H, W, 256]` for each level of each pixel, given the pixels before it.

    The channels of one pixel are independent, given those.
    """

    def __init__(self, channels: int, width: int = 32) -> None:
        super().__init__()
        sizes = [(channels, 2 * _MARGIN + 1), (width, 3), (width, 3)]
        self.layers = nn.ModuleList(
            MaskedConvolution(inputs, width, size, index == 0)
            for index, (inputs, size) in enumerate(sizes)
        )
        self.levels = nn.Linear(width, channels * _LEVELS)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu()
        scores: Tensor = self.levels(x.movedim(1, -1)).unflatten(-1, (-1, _LEVELS))
        return scores.movedim(-2, 1)


class PixelDefend(nn.Module):
    def __init__(self, network: PixelCnn, reach: int) -> None:
        super().__init__()
        self.network, self.reach = network, reach

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        """Pixels on one slanted line do not see each other, so each line is decoded at once, from
        stored activations. That gives the result of pixel-by-pixel decoding for one forward pass.
        """
        count, channels, height, width = x.shape
        given = (x * 255).round().long().permute(2, 3, 0, 1)
        layers = [layer for layer in self.network.layers if isinstance(layer, MaskedConvolution)]
        taps = [layer.taps() for layer in layers]
        stored = [
            x.new_zeros(height + _MARGIN, width + 2 * _MARGIN, count, layer.in_channels)
            for layer in layers
        ]
        window = torch.arange(-self.reach, self.reach + 1, device=x.device)
        all_rows = torch.arange(height, device=x.device)
        for line in range(width + (_MARGIN + 1) * (height - 1)):
            columns = line - (_MARGIN + 1) * all_rows
            rows, columns = (
                part[(columns >= 0) & (columns < width)] for part in (all_rows, columns)
            )
            here, hidden = (rows + _MARGIN, columns + _MARGIN), None
            for layer, (offsets, weights), inputs in zip(layers, taps, stored, strict=True):
                if hidden is not None:
                    inputs[here] = hidden.view(len(rows), count, layer.in_channels)
                seen = inputs[here[0][:, None] + offsets[:, 0], here[1][:, None] + offsets[:, 1]]
                hidden = linear(
                    seen.transpose(1, 2).flatten(2).flatten(0, 1), weights, layer.bias
                ).relu_()
            assert hidden is not None
            scores = linear(hidden, self.network.levels.weight, self.network.levels.bias)
            allowed = (given[rows, columns][..., None] + window).clamp_(0, _LEVELS - 1)
            best = (
                scores.view(len(rows), count, channels, _LEVELS)
                .gather(-1, allowed)
                .max(-1, keepdim=True)
            )
            stored[0][here] = allowed.gather(-1, best.indices)[..., 0].to(x.dtype) / 255
        return stored[0][_MARGIN:, _MARGIN:-_MARGIN].permute(2, 3, 0, 1).contiguous()


def build(context: BuildContext, classifier: nn.Module, reach: int = 16) -> nn.Module:
    """`reach` is how many of the 255 levels a pixel may move."""

    def train(network: PixelCnn) -> None:
        def loss(x: Tensor, y: Tensor, _: float) -> Tensor:
            x = x[:32]  # Each pixel is an example, so a few images make a large batch.
            levels = (x * 255).round().long()
            return functional.cross_entropy(network(x).flatten(0, -2), levels.flatten())

        data = context.data.sample(_TRAINING_IMAGES)
        train_classifier("pixel-defend", network, data, 3, context.run, loss, rate=1e-2, warp=0)

    network = context.trained("pixel-defend", lambda: PixelCnn(context.shape[0]), train)
    return Defended(PixelDefend(network, reach), classifier)
