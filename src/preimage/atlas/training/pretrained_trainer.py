"""Fitting an atlas to a pretrained encoder's features, each of which is computed once."""

import copy
import math
from dataclasses import asdict, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.atlas.encoders import denoiser
from preimage.atlas.encoders.pretrained import Pretrained
from preimage.atlas.model import AtlasClassifier
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.smoothed import SmoothedAtlas
from preimage.atlas.training.initialisation import first_charts
from preimage.data.dataset import Data, stratified_order
from preimage.errors import Error, first_line, require
from preimage.runtime.kernels import eigh, fast_dtype, linear, low_precision
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run, adam, descend, fit, one_cycle
from preimage.smoothing.vote import Vote
from preimage.targets.hub_loader import load_pretrained
from preimage.threats import L2, Threat

_PLAIN_SIDE = 224
# The default radius for each pixel of an image's side, and the noise for each unit of radius.
_USUAL_RADIUS, _SIGMA = 0.5 / 224, 0.8
_DRAWS, _RADIUS_DRAWS = 16, 128
_PASSES, _MOST_COPIES, _BATCH_SIZE = 6000, 8, 16
_DENOISER_IMAGES, _DENOISER_STEPS, _DENOISER_BATCH, _DENOISER_RATE = 1000, 1500, 4, 0.003
# How much more than it is the noise's variance counts, and the ridge, in mean variances.
_CONSISTENCY, _RIDGE = 2.0, 1.0
_THUMBNAILS, _THUMBNAIL_SIDE = 500, 64


class PretrainedTrainer(nn.Module):
    """Computes the features of `data`. `fit` then makes a model from any of its images."""

    encoder: Pretrained
    features: Tensor
    """`[1 + copies, N, F]`: of the images as they are, and then of noisy copies."""

    def __init__(
        self, source: str, data: Data, threat: Threat | None, given: AtlasSettings, run: Run
    ) -> None:
        super().__init__()
        channels, height, width = shape = data.preparation.shape
        require(channels in (1, 3), f"a pretrained encoder takes 1 or 3 channels, not {channels}")
        usual = L2(float(f"{_USUAL_RADIUS * math.sqrt(height * width):.2g}"))
        self.data, self.threat, self.seed = data, threat or usual, run.seed
        require(self.threat.radius or not given.sigma, "l2:0 has no noise, so it takes no sigma")
        self.sigma = given.sigma or _SIGMA * self.threat.radius
        try:
            loaded = load_pretrained(source, with_head=False)
        except Error as error:
            raise Error(f"{error}; the encoder orthogonal needs no download") from error
        self.revision = loaded.revision
        with seeded(run.seed, "start"):
            side = denoiser.SIDE if self.sigma else _PLAIN_SIDE
            encoder = Pretrained(loaded, shape, side, denoises=self.sigma > 0)
        # Not a submodule, so that no checkpoint holds the network.
        vars(self)["encoder"] = encoder.to(data.images.device)
        size = _fit_side(encoder, data.pixels(torch.arange(1)), source)
        usual_copies = min(max(_PASSES // len(data), 1), _MOST_COPIES) if self.sigma else 0
        copies = usual_copies if given.epochs is None else math.ceil(given.epochs)
        self.given = replace(given, epochs=(copies := max(copies, 1) if self.sigma else 0))
        run = run.including(source, loaded.revision, self.sigma, copies)
        if encoder.denoiser:
            rows = stratified_order(data.labels.cpu(), run.seed)[:_DENOISER_IMAGES].sort().values
            _train_denoiser(encoder.denoiser, data.pixels(rows), self.sigma, run)
        # Float16 halves the file. Rounding now makes the saved model the measured one.
        for weight in encoder.requires_grad_(False).parameters():
            weight.copy_(weight.half())
        self.register_buffer("features", data.images.new_zeros(1 + copies, len(data), size))
        self._compute_features(run)

    def _compute_features(self, run: Run) -> None:
        data, flat = self.data, self.features.flatten(0, 1)
        batches = torch.arange(len(flat), device=flat.device).split(_BATCH_SIZE)

        quick = copy.deepcopy(self.encoder)
        quick.network.to(fast_dtype(flat.device))

        @torch.no_grad()
        def step(_: Tensor, done: float) -> Tensor:
            rows = batches[round(done * len(batches))]
            x, is_copy = data.pixels(rows % len(data)), rows >= len(data)
            x = x + self.sigma * is_copy.view(-1, 1, 1, 1) * torch.randn_like(x)
            with low_precision(x.device):
                flat[rows] = quick.raw_features(x).float()
            return flat[rows].sum()

        fit("features", step, self, [], examples=1, batch_size=1, steps=len(batches), run=run)

    def fit(self, index: Tensor) -> AtlasClassifier:
        """A model from the images numbered `index`. It outdates the model of any earlier call."""
        data, given, encoder = self.data, self.given, self.encoder
        labels, classes = data.labels[index], len(data.classes)
        raw = self.features[1:, index] if self.sigma else self.features[:, index]
        encoder.origin, encoder.whitening = _whitening(raw, labels, given.dimensions)
        points = encoder.whitened(raw.flatten(0, 1))
        charts, rank = given.charts or 1, min(given.rank or 0, points.shape[1])
        with seeded(self.seed, "charts"):
            atlas = first_charts(points, labels.repeat(len(raw)), classes, charts, rank, None)
        shown = _shown(labels.cpu(), self.seed).to(labels.device)
        height, width = (min(side, _THUMBNAIL_SIDE) for side in data.preparation.shape[1:])
        parts = (data.pixels(rows) for rows in index[shown].split(100))
        thumbnails = torch.cat([functional.adaptive_avg_pool2d(x, (height, width)) for x in parts])
        encoder.thumbnails = (255 * thumbnails).round()
        encoder.thumbnail_features = encoder.whitened(raw[:, shown].mean(0)).half().float()
        encoder.thumbnail_labels = labels[shown].float()
        tensors = {name: vars(atlas)[name] for name in ("mean", "centres", "directions")}
        model = AtlasClassifier(tensors, encoder, data.classes, data.preparation)
        if self.sigma:
            model = SmoothedAtlas.around(model, Vote(self.sigma, _DRAWS, _RADIUS_DRAWS))
        sizes = {"charts": charts, "rank": rank, "dimensions": points.shape[1]}
        settings = asdict(given) | sizes | {"sigma": self.sigma or None}
        model.record = {"settings": settings, "threat": str(self.threat), "revision": self.revision}
        return model.to(labels.device)

    def measure(self, model: AtlasClassifier, index: Tensor) -> tuple[Tensor, Tensor]:
        """The scores `[N, classes]` and novelty `[N]` of the images numbered `index`."""
        raw = self.features[:, index]
        scores = model.feature_scores(self.encoder.whitened(raw.flatten(0, 1)))
        clean, noisy = scores[: len(index)], scores[len(index) :]
        if isinstance(model, SmoothedAtlas):
            noisy = noisy.unflatten(0, (-1, len(index))).transpose(0, 1)
            return model.vote.tally(noisy), -clean.amax(1)
        return clean, -clean.amax(1)


def _fit_side(encoder: Pretrained, x: Tensor, source: str) -> int:
    """Fall back on the network's own size if it takes no other. Returns the number of features."""
    try:
        try:
            return encoder.raw_features(x).shape[1]
        except (ValueError, RuntimeError):
            encoder.side = encoder.network.config.image_size
            return encoder.raw_features(x).shape[1]
    except Exception as error:
        raise Error(f"{source} is no encoder of images: {first_line(error)}") from error


def _train_denoiser(network: denoiser.Denoiser, images: Tensor, sigma: float, run: Run) -> None:
    with torch.no_grad():
        sample = images[:: math.ceil(len(images) / 500)]
        power = torch.cat([network.spectrum(x) for x in sample.split(50)]).square_().mean(0)
        network.gains.copy_(power / (power + sigma**2))
    optimizer = adam(network.parameters(), _DENOISER_RATE)

    def step(batch: Tensor, done: float) -> Tensor:
        x = images[batch]
        with low_precision(x.device):
            denoised = network(x + sigma * torch.randn_like(x))
        loss = functional.mse_loss(denoised.float(), network.picture(network.spectrum(x)))
        return descend(optimizer, loss, one_cycle(done, warm_up=0.02))

    steps = min(_DENOISER_STEPS, 5 * len(images))
    sizes = {"examples": len(images), "batch_size": _DENOISER_BATCH, "steps": steps}
    fit("denoiser", step, network, [optimizer], **sizes, run=run)


def _whitening(raw: Tensor, labels: Tensor, dimensions: int | None) -> tuple[Tensor, Tensor]:
    """The origin and the matrix of linear discriminant analysis, for `raw [copies, N, F]`."""
    means, counts = raw.mean(0), labels.bincount()[:, None]
    centres = raw.new_zeros(len(counts), raw.shape[2]).index_add_(0, labels, means) / counts
    spread, noise = means - centres[labels], (raw - means).flatten(0, 1)
    covariance = linear(spread.T, spread.T) / len(spread)
    covariance += _CONSISTENCY * linear(noise.T, noise.T) / len(noise)
    variances, axes = eigh(covariance)
    ridge = _RIDGE * variances.mean() + 1e-3 * raw.var(correction=0) + 1e-6
    matrix = axes.T / (variances[:, None] + ridge).sqrt()
    if dimensions:
        between = (centres - centres.mean(0)) @ matrix.T
        matrix = eigh(between.T @ between)[1][:, -dimensions:].T @ matrix
    return means.mean(0), matrix.contiguous()


def _shown(labels: Tensor, seed: int) -> Tensor:
    """The images that explanations may show: as many of each class, and at least one."""
    order = stratified_order(labels, seed)
    each = max(1, _THUMBNAILS // (classes := int(labels.max()) + 1))
    return torch.cat([order[labels[order] == label][:each] for label in range(classes)])
