"""Training an atlas for a threat."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.model import AtlasClassifier
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training import defaults
from preimage.atlas.training.initialisation import POOLING_CLASSES
from preimage.atlas.training.loss import training_losses
from preimage.atlas.training.weights import ChartWeights
from preimage.data.augmentation import FINE, Augmentation
from preimage.data.dataset import Data
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run, adam, descend, fit, one_cycle, steps_for
from preimage.threats import Threat

_BATCH_SIZE, _SMALL_BATCH_SIZE, _FEW_IMAGES = 256, 96, 2000
_EPOCHS, _OVERLAPPING_EPOCHS, _MOST_STEPS = 15, 12, 3500
_LEAST_STEPS, _TRIAL_STEPS = 170, 30
# The inversion loss keeps the charts on the data. Its weight is this, over its value at the start.
_BALL_INVERSION, _BOX_INVERSION = 0.05, 0.02
_MNIST_VARIANCE = 52.0
_DROPOUT = 0.2


def train_atlas(
    data: Data, threat: Threat | None, given: AtlasSettings, run: Run
) -> AtlasClassifier:
    """A model on the device of `data`. Its record has the threat, and every default filled in."""
    images, labels, classes = data.images, data.labels, len(data.classes)
    pixels = images.flatten(1)
    with seeded(run.seed, "start"), torch.no_grad():
        curve = ToneCurve(*given.curve) if given.curve else defaults.choose_curve(pixels, threat)
        overlapping = defaults.classes_overlap(pixels, labels)
        start = defaults.starting_charts(pixels, curve, labels, classes, threat, given, overlapping)
        sample = torch.randperm(len(pixels))[:1000]
        probe = pixels[sample]
        threat = threat or defaults.default_threat(start, curve(probe)).scaled(1 / curve.slope)
        first_loss = float(training_losses(start, curve, probe, labels[sample], threat, 0)[2])
    augmentation = Augmentation.suited_to(images, labels, given.warp, FINE)
    # Overlapping classes are learned by heart sooner, and their loss already weighs every mistake.
    epochs = _OVERLAPPING_EPOCHS if overlapping else _EPOCHS
    usual_weight = 0.12 if not threat.is_box and not overlapping else 0.05
    clean_weight = usual_weight if given.clean_weight is None else given.clean_weight
    is_few = len(images) < _FEW_IMAGES
    batch_size = _SMALL_BATCH_SIZE if is_few else _BATCH_SIZE
    if given.epochs is not None:
        steps = steps_for(given.epochs, len(images), batch_size)
    elif is_few:
        steps = _TRIAL_STEPS if run.is_trial else _LEAST_STEPS
    else:
        steps = min(max(steps_for(epochs, len(images), batch_size), _LEAST_STEPS), _MOST_STEPS)

    weights = ChartWeights(start)
    variance = (curve(probe) - start.mean).square().sum(1).mean()
    spread = float(variance / _MNIST_VARIANCE) ** 0.5
    aim = defaults.training_threat(threat, float(variance.sqrt()))
    # Directions pooled from many classes are better than what one class's images would teach.
    is_pooled = classes >= POOLING_CLASSES
    rates = [
        (weights.centres, (0.002 if is_pooled else 0.007) * spread),
        (weights.directions, 0.00006 if is_pooled else 0.0012),
        (weights.basis, 0.0005),
    ]
    groups = [{"params": [w], "lr": rate} for w, rate in rates if w is not None and w.numel()]
    optimizer = adam(groups, 0.0)
    inversion_weight = _BOX_INVERSION if threat.is_box else _BALL_INVERSION
    inversion_weight /= max(first_loss, 0.1 * spread**2, 1e-6)

    examples = defaults.balanced(labels)

    def step(batch: Tensor, done: float) -> Tensor:
        batch = examples[batch]
        x = augmentation(images[batch], labels[batch]).flatten(1)
        robust, mistake, inversion = training_losses(
            weights.charts(), curve, x, labels[batch], aim, _DROPOUT * (1 - done), not overlapping
        )
        loss = robust + clean_weight * mistake + inversion_weight * inversion
        loss = descend(optimizer, loss, one_cycle(done, warm_up=0.08))
        weights.constrain()
        return loss

    sizes = {"examples": len(examples), "batch_size": batch_size, "steps": steps}
    fit("atlas", step, weights, [optimizer], **sizes, run=run.including(given, threat))
    settings = replace(
        given,
        charts=start.per_class,
        rank=start.rank,
        dimensions=start.centres.shape[1],
        curve=(curve.low, curve.high),
        epochs=steps / steps_for(1, len(images), batch_size),
        warp=augmentation.warp,
        clean_weight=clean_weight,
    )
    model = AtlasClassifier(weights.finished(), curve, data.classes, data.preparation)
    model.record = {"settings": asdict(settings), "threat": str(threat)}
    return model
