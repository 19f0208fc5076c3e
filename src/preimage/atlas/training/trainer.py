"""Training an atlas for a threat."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from preimage.atlas.charts import Charts, limit_sigma, orthonormal
from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training.defaults import (
    choose_curve,
    is_scattered,
    natural_margin,
    starting_charts,
    training_threat,
)
from preimage.atlas.training.initialisation import POOLING_CLASSES
from preimage.atlas.training.loss import training_losses
from preimage.data.augmentation import FINE, Augmentation
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run, adam, descend, fit, one_cycle, steps_for
from preimage.threats import Threat

BATCH_SIZE = 256
_EPOCHS, _SCATTERED_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 15, 12, 200, 3500
# The inversion loss keeps the charts on the data. Its weight is this, over its value at the start.
_INVERSION_WEIGHTS = {"l2": 0.05, "linf": 0.02}
_MNIST_VARIANCE = 52.0
_DROPOUT = 0.2
_STEPS_BETWEEN_REPAIRS = 10


@dataclass(frozen=True)
class TrainedAtlas:
    tensors: dict[str, Tensor]
    curve: ToneCurve
    threat: Threat
    settings: AtlasSettings
    """With every default filled in."""


class _Learner(nn.Module):
    steps: Tensor

    def __init__(self, start: Charts) -> None:
        super().__init__()
        self.classes, self.mean = start.classes, start.mean
        self.centres, self.directions = nn.Parameter(start.centres), nn.Parameter(start.directions)
        self.basis = None if start.basis is None else nn.Parameter(start.basis)
        self.register_buffer("steps", torch.tensor(0))

    def charts(self) -> Charts:
        basis = None if self.basis is None else orthonormal(self.basis)
        return Charts(self.classes, self.mean, basis, self.centres, self.directions)

    @torch.no_grad()
    def repair(self) -> None:
        """Every few steps, bring the weights back to σ < 1 and an orthonormal basis."""
        self.steps += 1
        if self.steps % _STEPS_BETWEEN_REPAIRS:
            return
        turn, rows = limit_sigma(self.directions)
        self.directions.copy_(turn @ rows)
        if self.basis is not None:
            self.basis.copy_(orthonormal(self.basis))


def train_atlas(
    images: Tensor,
    labels: Tensor,
    classes: int,
    threat: Threat | None,
    given: AtlasSettings,
    run: Run,
) -> TrainedAtlas:
    pixels = images.flatten(1)
    with seeded(run.seed, "start"), torch.no_grad():
        curve = ToneCurve(*given.curve) if given.curve else choose_curve(pixels, threat)
        scattered = is_scattered(pixels, labels)
        start = starting_charts(pixels, curve, labels, classes, threat, given, scattered)
        sample = torch.randperm(len(pixels))[:1000]
        threat = threat or natural_margin(start, curve(pixels[sample])).scaled(1 / curve.slope)
        first_loss = float(
            training_losses(start, curve, pixels[sample], labels[sample], threat, 0)[2]
        )
    augmentation = Augmentation.suited_to(images, labels, given.warp, FINE)
    # Scattered classes are learned by heart sooner, and their loss already weighs every mistake.
    epochs = _SCATTERED_EPOCHS if scattered else _EPOCHS
    usual_weight = 0.12 if not threat.is_box and not scattered else 0.05
    clean_weight = usual_weight if given.clean_weight is None else given.clean_weight
    steps = steps_for(epochs if given.epochs is None else given.epochs, len(images), BATCH_SIZE)
    if given.epochs is None:
        steps = min(max(steps, _LEAST_STEPS), _MOST_STEPS)

    learner = _Learner(start)
    variance = (curve(pixels[sample]) - start.mean).square().sum(1).mean()
    spread, aim = (
        float(variance / _MNIST_VARIANCE) ** 0.5,
        training_threat(threat, float(variance.sqrt())),
    )
    # Directions pooled from many classes are better than what one class's images would teach.
    is_pooled = classes >= POOLING_CLASSES
    rates = [
        (learner.centres, (0.002 if is_pooled else 0.007) * spread),
        (learner.directions, 0.00006 if is_pooled else 0.0012),
        (learner.basis, 0.0005),
    ]
    groups = [{"params": [w], "lr": rate} for w, rate in rates if w is not None and w.numel()]
    optimizer = adam(groups, 0.0)
    inversion_weight = _INVERSION_WEIGHTS[threat.norm] / max(first_loss, 0.1 * spread**2, 1e-6)

    def step(batch: Tensor, done: float) -> Tensor:
        x = augmentation(images[batch], labels[batch]).flatten(1)
        robust, mistake, inversion = training_losses(
            learner.charts(), curve, x, labels[batch], aim, _DROPOUT * (1 - done), not scattered
        )
        loss = robust + clean_weight * mistake + inversion_weight * inversion
        loss = descend(optimizer, loss, one_cycle(done, warm_up=0.08))
        learner.repair()
        return loss

    run = run.including(given, threat)
    fit(
        "atlas",
        step,
        learner,
        [optimizer],
        examples=len(images),
        batch_size=BATCH_SIZE,
        steps=steps,
        run=run,
    )
    with torch.no_grad():
        charts = learner.charts().orthogonalised()
    parts = {name: getattr(charts, name) for name in ("mean", "basis", "centres", "directions")}
    settings = replace(
        given,
        charts=charts.per_class,
        rank=charts.rank,
        dimensions=charts.centres.shape[1],
        curve=(curve.low, curve.high),
        epochs=steps / steps_for(1, len(images), BATCH_SIZE),
        warp=augmentation.warp,
        clean_weight=clean_weight,
    )
    tensors = {name: part.detach() for name, part in parts.items() if part is not None}
    return TrainedAtlas(tensors, curve, threat, settings)
