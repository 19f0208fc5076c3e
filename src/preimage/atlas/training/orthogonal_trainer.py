"""Training an orthogonal encoder together with its atlas."""

import math
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.atlas.charts import Charts
from preimage.atlas.encoders.orthogonal import Orthogonal
from preimage.atlas.model import AtlasClassifier
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training.defaults import balanced
from preimage.atlas.training.orthogonal_steps import OrthogonalDescent, retract, training_features
from preimage.atlas.training.symmetries import Symmetries
from preimage.atlas.training.weights import ChartWeights
from preimage.data.dataset import Data
from preimage.runtime.kernels import fast_dtype
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run, adam, fit, set_rate, steps_for
from preimage.threats import L2, Threat

_WIDTHS, _DEPTHS, _DENSE = (32, 64, 128), (3, 3, 2), (256, 256)
_RANK = 16
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 25, 1000, 2500
# A large batch spreads the optimiser's cost, and small parts of it stay in the processor's cache.
_BATCH_SIZE, _PART_SIZE = 512, 128
_MATRIX_RATE, _RATE, _DIRECTION_RATE, _WARM_UP = 0.02, 0.007, 0.002, 0.01
# The default radius, as a share of the images' distance from their mean.
_USUAL_MARGIN = 0.01
# In units of the radius.
_AIM, _SOFTNESS = 1.42, 1.06
_INVERSION_WEIGHT = 0.01


class _Weights(nn.Module):
    def __init__(self, data: Data, given: AtlasSettings, shift: int) -> None:
        super().__init__()
        scale, classes = given.scale or 1, len(data.classes)
        widths, dense = ([8 * math.ceil(w * scale / 8) for w in part] for part in (_WIDTHS, _DENSE))
        dense[-1] = given.dimensions or dense[-1]
        self.encoder = Orthogonal(data.images.shape[1:], widths, _DEPTHS, dense)
        for fold in self.encoder.folds:
            if fold.weight.shape[0] != fold.weight.shape[1]:
                nn.init.orthogonal_(fold.weight)
        count, size = classes * (given.charts or 1), dense[-1]
        rank = min(_RANK if given.rank is None else given.rank, size)
        directions = 0.3 * torch.randn(count, rank, size) / math.sqrt(size)
        origin = data.images.new_zeros(size)
        self.atlas = ChartWeights(
            Charts(classes, origin, None, 0.05 * torch.randn(count, size), directions)
        )
        self.symmetries = Symmetries(data, shift)

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        charts = self.atlas.charts()
        features = (training_features(self.encoder, p, fast_dtype(x.device)) for p in x.split(128))
        return charts.scores(torch.cat(list(features))).argmin(1) // charts.per_class


def train_orthogonal(
    data: Data, threat: Threat | None, given: AtlasSettings, run: Run
) -> AtlasClassifier:
    """A model on the device of `data`. Its record has the threat, and every default filled in."""
    images, labels, device = data.images, data.labels, data.images.device
    sample = images[:: math.ceil(len(data) / 2000)]
    usual = max(_USUAL_MARGIN * float(sample.var(0, correction=0).sum().sqrt()), 0.01)
    threat = threat or L2(float(f"{usual:.2g}"))
    radius = max(threat.radius, usual / 2)
    clean_weight = given.clean_weight or 0
    # A sharper loss spends less on wide margins, and more on the images that are nearly right.
    softness = max(_SOFTNESS * min(radius, usual), radius / 3) / (1 + clean_weight)
    batch_size = min(_BATCH_SIZE, _PART_SIZE * math.ceil(len(data) / 10_000))
    steps = steps_for(_EPOCHS if given.epochs is None else given.epochs, len(data), batch_size)
    if given.epochs is None:
        steps = min(max(steps, _LEAST_STEPS), _MOST_STEPS)
    warp = 1.0 if given.warp is None else given.warp
    shift = round(warp * min(images.shape[2:]) / 16)

    with seeded(run.seed, "start"):
        weights = _Weights(data, given, shift).to(device)
    encoder, atlas = weights.encoder, weights.atlas
    optimizers = [
        OrthogonalDescent([fold.weight for fold in encoder.folds], _MATRIX_RATE),
        adam([*(fold.bias for fold in encoder.folds), atlas.centres], _RATE),
        adam([atlas.directions], _DIRECTION_RATE),
    ]

    examples = balanced(labels)

    def step(batch: Tensor, done: float) -> Tensor:
        batch = weights.symmetries.usable(examples[batch], done, steps, weights.predict)
        weights.zero_grad()
        total = images.new_zeros(())
        for part in batch.split(_PART_SIZE):
            x, part_labels = weights.symmetries(part)
            points = training_features(encoder, x, fast_dtype(device))
            radii, inversion = rival_radii(atlas.charts(), points, part_labels, radius)
            shortfall = torch.logsumexp((_AIM * radius - radii) / softness, 1)
            loss = functional.softplus(shortfall).mean() + _INVERSION_WEIGHT * inversion.mean()
            loss.backward()
            total += loss.detach()
        for optimizer in optimizers:
            set_rate(optimizer, min(1, (done + 1 / steps) / _WARM_UP) * (1 - done))
            optimizer.step()
        atlas.constrain()
        return total

    sizes = {"examples": len(examples), "batch_size": batch_size, "steps": steps}
    fit("orthogonal", step, weights, optimizers, **sizes, run=run.including(given, threat))
    for fold in encoder.folds * 3:
        retract(fold.weight, torch.float32)
    tensors = atlas.finished()
    settings = replace(
        given,
        charts=len(atlas.centres) // atlas.classes,
        rank=atlas.directions.shape[1],
        dimensions=atlas.centres.shape[1],
        epochs=steps / steps_for(1, len(data), batch_size),
        warp=warp,
        scale=given.scale or 1,
        clean_weight=clean_weight,
    )
    model = AtlasClassifier(tensors, encoder, data.classes, data.preparation)
    model.record = {"settings": asdict(settings), "threat": str(threat)}
    model.record["symmetries"] = weights.symmetries.names
    return model


def rival_radii(
    charts: Charts, points: Tensor, labels: Tensor, radius: float
) -> tuple[Tensor, Tensor]:
    """`[B, G]`: about how far each of `points [B, D]` must move for a rival chart to win.

    It is negative where the rival wins already. Also `[B]`, each point's inversion loss, with a
    gradient for the charts alone: features that shrank would lower it too.
    """
    each, gram = torch.arange(len(points)), charts.directions @ charts.directions.mT
    projected = charts.project(points)
    along, scores = projected[:, :-1], projected[:, -1] - projected[:, :-1].square().sum(1)
    is_own = torch.arange(len(gram)).to(labels) // charts.per_class == labels[:, None]
    own = scores.detach().masked_fill(~is_own, torch.inf).argmin(1)
    centres, directions = charts.centres[own], charts.directions[own]
    closest = centres + (along[each, :, own][:, None] @ directions)[:, 0]
    # With u the closest point, v = u − μ − Wᵀp, whose length needs only W(u − μ).
    to_closest = charts.project(closest)
    pulled = (along.permute(2, 0, 1) @ gram).permute(1, 2, 0)
    overlap = (along * (pulled - 2 * to_closest[:, :-1])).sum(1)
    slopes = (closest.square().sum(1, keepdim=True) + to_closest[:, -1] + overlap).clamp(min=1e-4)
    bend = (to_closest[:, :-1] - pulled).square().sum(1) / slopes
    radii = (scores - scores[each, own][:, None]) / (2 * slopes.sqrt() + radius * bend)
    offsets = points.detach() - centres
    inversion = offsets.square().sum(1) - (directions @ offsets[..., None]).square().sum((1, 2))
    return radii.masked_fill(is_own, torch.inf), inversion
