"""Defaults that are drawn from the data: the tone curve, the sizes, and the margin."""

from dataclasses import replace

import torch
from torch import Tensor

from preimage.atlas.charts import Charts
from preimage.atlas.encoders.tone_curve import ToneCurve
from preimage.atlas.proofs.l2 import L2Prover
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training.initialisation import first_charts, principal_components
from preimage.errors import require
from preimage.runtime.kernels import nearest_other
from preimage.runtime.seeds import generator_for
from preimage.threats import L2, Threat

_SAMPLE = 2000
_RANK, _KEPT_VARIANCE = 24, 0.93
_LEAST_DIMENSIONS, _MOST_DIMENSIONS = 64, 256
_MOST_WEIGHTS = 200_000_000
_WIDE_RANK, _WIDE_DIMENSIONS = 160, 384
_LEAST_MARGIN = 0.055
_MOST_REPEATS = 50


def _sample(pixels: Tensor, count: int = _SAMPLE) -> Tensor:
    return pixels[torch.randperm(len(pixels))[:count]]


def is_two_tone(pixels: Tensor) -> bool:
    return bool(((_sample(pixels) - 0.5).abs() > 0.4).float().mean() > 0.85)


def classes_overlap(pixels: Tensor, labels: Tensor) -> bool:
    """Whether an image's nearest neighbour is mostly of another class, as among photographs.

    Many small charts then only learn the training set by heart; one wide chart a class does better.
    """
    chosen = torch.randperm(len(pixels), generator=generator_for("scatter"))[:_SAMPLE]
    pixels, labels = pixels[chosen], labels[chosen]
    return bool((labels[nearest_other(pixels, pixels)[1]] == labels).float().mean() < 0.5)


def balanced(labels: Tensor) -> Tensor:
    """The images' indices, repeated in each class that has at most half as many as the largest."""
    counts = labels.bincount()
    repeats = (counts.max() // counts.clamp(min=1)).clamp(1, _MOST_REPEATS)
    return torch.arange(len(labels), device=labels.device).repeat_interleave(repeats[labels])


def training_threat(threat: Threat, spread: float) -> Threat:
    """A margin that is tiny beside the images' `spread` teaches little, so L2 aims at no less."""
    return L2(max(threat.radius, _LEAST_MARGIN * spread)) if not threat.is_box else threat


def choose_curve(pixels: Tensor, threat: Threat | None) -> ToneCurve:
    """Against L∞, a black ground is kept black, and the greys of line art are squeezed out."""
    if not threat or not threat.is_box or threat.radius >= 0.5:
        return ToneCurve()
    if is_two_tone(pixels):
        high = min(max(threat.radius + 0.1, 0.55), 1 - threat.radius + 0.01)
        return ToneCurve(threat.radius, high)
    if (_sample(pixels) < 0.02).float().mean() > 0.25:
        return ToneCurve(threat.radius, threat.radius + 0.3)
    return ToneCurve()


def starting_charts(
    pixels: Tensor,
    curve: ToneCurve,
    labels: Tensor,
    classes: int,
    threat: Threat | None,
    given: AtlasSettings,
    overlapping: bool,
) -> Charts:
    count, size = pixels.shape
    per_class = count // classes
    # Where every pixel can move, the L∞ bound is exact for points, and loose for flat charts.
    as_points = bool(threat and threat.is_box) and not is_two_tone(pixels) and per_class >= 100
    pixels = curve(pixels)
    if overlapping and not as_points:
        wide = min(_WIDE_RANK, per_class // 8, size // 3)
        is_wide = wide > _RANK and given.rank is None and not given.charts
        enough = max(_MOST_DIMENSIONS, wide * _WIDE_DIMENSIONS // _WIDE_RANK)
        dimensions = given.dimensions or enough
        given = replace(given, charts=1, rank=wide, dimensions=dimensions) if is_wide else given
    basis = None
    if (given.dimensions or (size if as_points else _LEAST_DIMENSIONS)) < size:
        basis, shares = principal_components(pixels, given.dimensions or _MOST_DIMENSIONS)
        enough = int((shares.cumsum(0) < _KEPT_VARIANCE).sum()) + 1
        basis = basis[: given.dimensions or max(enough, _LEAST_DIMENSIONS)]
    dimensions = size if basis is None else len(basis)
    rank = given.rank
    if rank is None:
        rank = 0 if as_points else min(_RANK, max(per_class - 1, 0), dimensions // 3)
    rank = min(rank, dimensions)
    usual = min(96, per_class // 20) if as_points else min(32, per_class // 40)
    charts = given.charts or max(1, usual)
    require(
        classes * charts * (rank + 1) * dimensions <= _MOST_WEIGHTS,
        f"that atlas has over {_MOST_WEIGHTS:,} weights: lower charts, rank or dimensions",
    )
    return first_charts(pixels, labels, classes, charts, rank, basis)


def default_threat(charts: Charts, curved: Tensor) -> Threat:
    """An L2 radius that most images can have: a little under the untrained atlas's median."""
    radii = L2Prover(charts.orthogonalised(), ToneCurve(), _sample(curved, 200)).radius()
    return L2(max(float(f"{0.75 * float(radii.median()):.2g}"), 0.01))
