"""A first atlas, from k-means in each class and the principal directions around each centre."""

from collections.abc import Iterator

import torch
from torch import Tensor

from preimage.atlas.charts import Charts
from preimage.inversion.objective import PRIOR_WEIGHT
from preimage.runtime.kernels import distances, eigh, linear

_PCA_IMAGES = 10_000
_EXACT_PCA_PIXELS = 1024
_IMAGES_PER_CHART = 150
_KMEANS_ROUNDS = 8
POOLING_CLASSES, _POOLED_IMAGES = 100, 1000


def principal_components(pixels: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Up to `most` components `[k, n]` of `pixels [N, n]`, and each one's share of the variance."""
    centred = pixels[torch.randperm(len(pixels))[:_PCA_IMAGES]] - pixels.mean(0)
    if pixels.shape[1] <= _EXACT_PCA_PIXELS:
        variances, vectors = (part.flip(-1) for part in eigh(linear(centred.T, centred.T)))
    else:
        variances, vectors = _leading_axes(centred, min(most + 16, *centred.shape))
    return vectors[:, :most].T.contiguous(), variances[:most] / (centred.square().sum() + 1e-12)


def _leading_axes(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared singular values `[..., count]` of `points [..., M, D]`, and their axes."""
    # A trace of noise gives repeated or constant images full rank, which LAPACK's SVD can need.
    noisy = torch.randn(points.shape).mul_(1e-5).add_(points.cpu())
    _, singular, vectors = torch.svd_lowrank(noisy, count)
    return singular.square().to(points), vectors.to(points)


def first_charts(
    pixels: Tensor, labels: Tensor, classes: int, per_class: int, rank: int, basis: Tensor | None
) -> Charts:
    mean = pixels.mean(0)
    centres, spreads = [], []
    for label in range(classes):
        members = (labels == label).nonzero()[:, 0]
        points = pixels[members[torch.randperm(len(members))[: per_class * _IMAGES_PER_CHART]]]
        points = points - mean if basis is None else linear(points - mean, basis)
        centres.append(_kmeans(points, per_class))
        spreads.append(_neighbours(points, centres[-1], rank))
    groups = spreads if classes < POOLING_CLASSES else _pooled(torch.cat(centres), spreads)
    directions = [_directions(group, rank) for group in groups]
    return Charts(classes, mean, basis, torch.cat(centres), torch.cat(directions))


def _kmeans(points: Tensor, count: int) -> Tensor:
    centres = points[torch.arange(count) % len(points)]
    for _ in range(_KMEANS_ROUNDS):
        nearest = distances(points, centres).argmin(1)
        sizes = nearest.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres = torch.where(sizes > 0, sums / sizes.clamp(min=1), centres)
    return centres


def _neighbours(points: Tensor, centres: Tensor, rank: int) -> Tensor:
    """`[K, M, D]`: the offsets from each centre to its nearest points."""
    count = min(len(points), max(len(points) // len(centres), 3 * rank))
    return points[distances(centres, points).topk(count, largest=False).indices] - centres[:, None]


def _pooled(centres: Tensor, spreads: list[Tensor]) -> Iterator[Tensor]:
    """Each chart's offsets, with those of the charts nearest to it.

    Among many classes, neighbours vary alike, and one class has too few images to show how.
    """
    size = int(torch.tensor([spread.shape[1] for spread in spreads]).median())
    offsets = torch.cat([spread[:, torch.arange(size) % spread.shape[1]] for spread in spreads])
    count = max(1, min(_POOLED_IMAGES // size, len(centres) // 10))
    for part in centres.split(50):
        yield offsets[distances(part, centres).topk(count, largest=False).indices].flatten(1, 2)


def _directions(offsets: Tensor, rank: int) -> Tensor:
    """W: the directions in which each of `offsets [K, M, D]` varies, with σ² = s / (s + 0.49)."""
    charts, count, dimensions = offsets.shape
    directions = 1e-3 * torch.randn(charts, rank, dimensions, device=offsets.device)
    if found := min(rank, count, dimensions):
        squares, vectors = _leading_axes(offsets, found)
        sigma = (squares / (squares + count * PRIOR_WEIGHT)).sqrt()
        directions[:, :found] += sigma[..., None] * vectors.mT
    return directions
