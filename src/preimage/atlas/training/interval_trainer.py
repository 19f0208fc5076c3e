"""Training an interval encoder on its own bound, with one point for each class behind it."""

import math
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.atlas.encoders.interval import Interval, Layer
from preimage.atlas.model import AtlasClassifier
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training.defaults import balanced
from preimage.atlas.training.symmetries import Symmetries
from preimage.data.dataset import Data
from preimage.runtime.kernels import fast_dtype
from preimage.runtime.seeds import generator_for, seeded
from preimage.runtime.training_loop import Run, descend, fit, steps_for
from preimage.threats import Linf, Threat

_WIDTHS, _FEATURES, _FIRST_GRID = (32, 64, 64), 128, 16
_GREY_RAMPS, _COLOUR_RAMPS = 4, 1
_USUAL_RADIUS = 2 / 255
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 12, 600, 6000
# Only the first images of a batch also pass without a box, for the clean loss and the statistics.
_BATCH_SIZE, _CLEAN_IMAGES, _CLEAN_WEIGHT = 128, 32, 0.5
# At the weights' rate, most units would soon switch themselves off.
_RATE, _NORM_RATE = 0.04, 0.005
# The weight decay is this, over the number of steps.
_DECAY, _WARM_UP, _COOL_DOWN = 40, 0.02, 0.7
# The shares of training in which the radius rises, and after which the statistics stay fixed.
_RISE, _FREEZE = 0.3, 0.7
# First weights are normal numbers raised to this power, so that a unit starts with few inputs.
_SPARSITY = 8
_STATISTICS_IMAGES, _STATISTICS_ROWS = 2000, 2048


class _BoxRelu(torch.autograd.Function):
    """From a centre and half-widths, to the sum and the difference of the ends behind a ReLU."""

    @staticmethod
    def forward(ctx: Any, centre: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
        high, low = (centre + widths).relu_(), centre.sub_(widths).relu_()
        ctx.save_for_backward(high, low)
        return high + low, high - low

    @staticmethod
    def backward(ctx: Any, total: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        high, low = ctx.saved_tensors
        for_high = torch.ops.aten.threshold_backward(total + span, high, 0)
        for_low = torch.ops.aten.threshold_backward(total - span, low, 0)
        return for_high + for_low, for_high.sub_(for_low)


class _Normalised(nn.Module):
    """A layer under batch norm, whose weight is held as its signed root.

    A weight near zero then takes tiny steps. Adam's noise on many such weights would otherwise
    add up in |W|, and widen every box.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, layer: Layer, sparsity: int) -> None:
        super().__init__()
        self.layer, start = layer, torch.randn_like(layer.weight)
        start = start.sign() * start.abs() ** sparsity
        start = start / (2 * _per_unit(start.flatten(1).norm(dim=1), start))
        self.root = nn.Parameter(start.sign() * start.abs().sqrt())
        self.gain = nn.Parameter(torch.ones(len(start)))
        self.shift = nn.Parameter(torch.zeros(len(start)))
        self.register_buffer("mean", torch.zeros(len(start)))
        self.register_buffer("variance", torch.ones(len(start)))

    def forward(self, x: Tensor, is_frozen: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the weight and bias with the norm folded in."""
        weight = self.root * self.root.abs()
        y = self.layer.product(x, weight.to(x.dtype)).movedim(1, -1)
        mean, variance = self.mean, self.variance
        if not is_frozen:
            rows = y.flatten(0, -2)
            rows = rows[:: len(rows) // max(_STATISTICS_ROWS, 16 * len(x)) | 1].float()
            variance = (rows - (mean := rows.mean(0))).square().mean(0)
            self.mean, self.variance = mean.detach(), variance.detach()
        scale = self.gain * (variance + 1e-5).rsqrt()
        bias = self.shift - scale * mean
        y = torch.addcmul(bias.to(y), y, scale.to(y)).relu_().movedim(-1, 1)
        return y, weight * _per_unit(scale, weight), bias


def _per_unit(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.dim() - 1))


class _Weights(nn.Module):
    def __init__(self, data: Data, given: AtlasSettings, shift: int) -> None:
        super().__init__()
        shape, scale = data.images.shape[1:], given.scale or 1
        first, second, third, features = (
            8 * math.ceil(width * scale / 8) for width in (*_WIDTHS, _FEATURES)
        )
        patch = math.ceil(math.sqrt(shape[1:].numel()) / _FIRST_GRID)
        convolutions = [(first, patch + 2, patch), (second, 2, 2), (third, 3, 1)]
        ramps = _GREY_RAMPS if shape[0] == 1 else _COLOUR_RAMPS
        self.encoder = Interval(shape, ramps, convolutions, given.dimensions or features)
        self.layers = nn.ModuleList(
            _Normalised(layer, _SPARSITY if index else 1)
            for index, layer in enumerate(self.encoder.layers)
        )
        self.head = nn.Linear(self.encoder.features, len(data.classes))
        self.symmetries = Symmetries(data, shift)

    def features(self, x: Tensor, is_frozen: bool) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """`[N, D]`, and each layer's weight and bias."""
        y, folded = self.encoder.ramped(x).to(fast_dtype(x.device)), []
        for layer in self.layers:
            y, weight, bias = layer(y, is_frozen)
            folded.append((weight, bias))
        return y.float(), folded

    def losses(
        self, x: Tensor, labels: Tensor, radius: float, is_frozen: bool
    ) -> tuple[Tensor, Tensor]:
        """The cross-entropy of the worst scores in the box, and of the clean ones."""
        features, folded = self.features(x[:_CLEAN_IMAGES], is_frozen)
        total, span = (end.to(fast_dtype(x.device)) for end in self.encoder.first_box(x, radius))
        for layer, (weight, bias) in zip(self.encoder.layers, folded, strict=True):
            half = (weight / 2).to(total.dtype)
            centre = layer.product(total, half, bias.to(half))
            total, span = _BoxRelu.apply(centre, layer.product(span, half.abs()))
        present, each = labels.unique(return_inverse=True)
        slopes = (self.head.weight - self.head.weight[present, None]).abs()[each]
        worst = self.head(total.float() / 2) + (slopes @ span.float()[..., None])[..., 0] / 2
        return (
            functional.cross_entropy(worst, labels),
            functional.cross_entropy(self.head(features), labels[:_CLEAN_IMAGES]),
        )

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        return self.head(torch.cat([self.features(p, True)[0] for p in x.split(128)])).argmax(1)


def train_interval(
    data: Data, threat: Threat | None, given: AtlasSettings, run: Run
) -> AtlasClassifier:
    """A model on the device of `data`. Its record has the threat, and every default filled in."""
    threat, examples = threat or Linf(_USUAL_RADIUS), balanced(data.labels)
    steps = steps_for(_EPOCHS if given.epochs is None else given.epochs, len(data), _BATCH_SIZE)
    if given.epochs is None:
        steps = min(max(steps, _LEAST_STEPS), _MOST_STEPS)
    epochs = steps / steps_for(1, len(data), _BATCH_SIZE)
    # Shifts only cost accuracy, until the network has had the time to learn its images by heart.
    warp = float(epochs > _EPOCHS) if given.warp is None else given.warp
    clean_weight = _CLEAN_WEIGHT if given.clean_weight is None else given.clean_weight
    with seeded(run.seed, "start"):
        shift = round(warp * min(data.images.shape[2:]) / 32)
        weights = _Weights(data, given, shift).to(data.images.device)
    roots = [layer.root for layer in weights.layers]
    others = [p for layer in weights.layers for p in (layer.gain, layer.shift)]
    groups: list[dict[str, Any]] = [
        {"params": roots, "weight_decay": _DECAY / max(steps, _LEAST_STEPS)},
        {"params": [*others, *weights.head.parameters()], "weight_decay": 0, "lr": _NORM_RATE},
    ]
    optimizer = torch.optim.AdamW(groups, _RATE, (0.9, 0.99), fused=True)
    order = torch.randperm(len(examples), generator=generator_for(run.seed, "statistics"))
    sample = examples[order[:_STATISTICS_IMAGES]]

    def step(batch: Tensor, done: float) -> Tensor:
        if _FREEZE <= done < _FREEZE + 1 / steps or weights.symmetries.are_due(done, steps):
            with torch.no_grad():
                weights.features(weights.symmetries(sample)[0], is_frozen=False)
        batch = weights.symmetries.usable(examples[batch], done, steps, weights.predict)
        radius = threat.radius * min(1, done / _RISE) ** 1.5
        x, labels = weights.symmetries(batch)
        worst, clean = weights.losses(x, labels, radius, done >= _FREEZE)
        # While the boxes are still loose, their full loss would switch every unit off.
        worst = worst / (worst.detach() / math.log(len(data.classes) + 5)).clamp(min=1)
        rate = min(1, (done + 1 / steps) / _WARM_UP, (1 - done) / _COOL_DOWN)
        return descend(optimizer, worst + clean_weight * clean, rate)

    sizes = {"examples": len(examples), "batch_size": _BATCH_SIZE, "steps": steps}
    fit("interval", step, weights, [optimizer], **sizes, run=run.including(given, threat))
    model = _finished(weights, data, sample)
    settings = replace(
        given,
        charts=1,
        rank=0,
        dimensions=weights.encoder.features,
        epochs=epochs,
        warp=warp,
        clean_weight=clean_weight,
        scale=given.scale or 1,
    )
    model.record = {"settings": asdict(settings), "threat": str(threat)}
    model.record["symmetries"] = weights.symmetries.names
    return model


@torch.no_grad()
def _finished(weights: _Weights, data: Data, sample: Tensor) -> AtlasClassifier:
    """The atlas that decides as the linear head does, with its points near the classes' means.

    One more feature, which is always 0, lets a point's distance from it stand for the bias.
    """
    features, folded = weights.features(data.images[sample], is_frozen=True)
    old = weights.encoder
    encoder = Interval(old.shape, old.ramps, old.convolutions, old.features + 1).to(features.device)
    for layer, (weight, bias) in zip(encoder.layers, folded, strict=True):
        layer.weight[: len(weight)], layer.bias[: len(bias)] = weight, bias
    mean, rows = features.mean(0), weights.head.weight - weights.head.weight.mean(0)
    own = rows[data.labels[sample]]
    length = (((features - mean) * own).sum() / own.square().sum()).clamp(min=0.1)
    heights = -2 * length * (weights.head.bias + rows @ mean) - (length * rows).square().sum(1)
    centres = torch.cat([length * rows, (heights - heights.min()).sqrt()[:, None]], 1)
    tensors = {"mean": functional.pad(mean, (0, 1)), "centres": centres}
    tensors["directions"] = centres.new_zeros(len(centres), 0, centres.shape[1])
    return AtlasClassifier(tensors, encoder, data.classes, data.preparation)
