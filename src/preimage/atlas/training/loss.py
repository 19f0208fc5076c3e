"""The training loss: an image's own chart against its nearest rivals, under the worst change."""

import torch
from torch import Tensor
from torch.nn import functional

from preimage.atlas.charts import Charts
from preimage.atlas.encoders.base import Encoder
from preimage.atlas.pair_margins import PairMargins, first_shares, into_ball, score
from preimage.threats import Threat

_RIVALS = 3
_RIVAL_SOFTNESS = 0.1
# In units of the threat's radius: the aim, and the point below which an image counts as an outlier.
_AIM, _OUTLIER, _SOFTNESS = 1.25, 0.4, 0.17
_OUTLIER_SHARE = 0.3
# A box's centre has other rivals than the image has, so some L∞ boxes are made small.
_SMALL_BOXES = 0.15
_SCORE_ELEMENTS = 1_500_000


def training_losses(
    charts: Charts,
    encoder: Encoder,
    x: Tensor,
    labels: Tensor,
    threat: Threat,
    dropout: float,
    discounts_outliers: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """For `x [B, n]`: the loss on the robust radius, on the clean decision, and the inversion loss.

    `dropout` hides that share of each image's own charts, so that no chart serves one image alone.
    `discounts_outliers` spends little on images that are far from being safe.
    """
    features = encoder(x)
    points = charts.coordinates(features)
    _ = charts.rows, charts.offsets  # Cached with their graph, before gradients are switched off.
    with torch.no_grad():
        centre, widths, origin = features, None, points
        if threat.is_box:
            shrink = torch.rand(len(x), 1, device=x.device) / (2 * _SMALL_BOXES)
            centre, widths = encoder.box(x, threat.radius * shrink.where(shrink < 0.5, 1))
            origin = charts.coordinates(centre)
        chosen = _own_and_rivals(charts, origin, labels, dropout)
    pair_margins = PairMargins(charts, *chosen, is_training=True)
    with torch.no_grad():
        if widths is None:
            change = _worst_in_ball(pair_margins, origin, features, threat.radius * encoder.slope)
        else:
            change = _worst_in_box(pair_margins, origin, widths[:, None])
            change += (centre - features)[:, None]
    points = points[:, None].expand(-1, change.shape[1], -1)
    both = torch.stack([points, points + charts.to_basis(change)], 2)
    clean, attacked = pair_margins.at_each(both)
    before, after = clean.margins[..., 0], attacked.margins[..., 0]

    # Where the margin would cross zero, as a share of the threat. It is free of the margins' scale.
    radii = before / (before - after).clamp(min=0.05)
    radius = -_RIVAL_SOFTNESS * torch.logsumexp(-radii / _RIVAL_SOFTNESS, 1)
    shortfall, excess = (functional.softplus(r - radius, 1 / _SOFTNESS) for r in (_AIM, _OUTLIER))
    robust = shortfall - discounts_outliers * (1 - _OUTLIER_SHARE) * excess
    mistake = functional.softplus(torch.logsumexp(-before, 1))
    inversion = score(clean.own)[:, 0, 0] + (features - charts.mean).square().sum(1)
    return robust.mean(), mistake.mean(), inversion.mean()


def _own_and_rivals(
    charts: Charts, points: Tensor, labels: Tensor, dropout: float
) -> tuple[Tensor, Tensor]:
    """Each point's best own chart `[B, 1]`, and its nearest rival charts `[B, M]`."""
    each = torch.arange(len(points), device=points.device)
    parts = points.split(max(16, _SCORE_ELEMENTS // charts.offsets.numel()))
    scores = torch.cat([charts.scores(part) for part in parts]).unflatten(1, (charts.classes, -1))
    own = scores[each, labels]
    own = (own + 1e4 * (torch.rand_like(own) < dropout)).argmin(1) + labels * charts.per_class
    scores[each, labels] = torch.inf
    count = min(_RIVALS, len(charts.centres) - charts.per_class)
    return own[:, None], scores.flatten(1).topk(count, largest=False).indices


def _descent(pair_margins: PairMargins, points: Tensor) -> Tensor:
    projections = pair_margins.at(points.expand(-1, pair_margins.rivals.shape[1], -1))
    return pair_margins.half_gradient(projections, first_shares(projections.margins)).neg_()


def _worst_in_ball(pair_margins: PairMargins, origin: Tensor, x: Tensor, radius: float) -> Tensor:
    low = -x[:, None]
    return into_ball(_descent(pair_margins, origin[:, None]), low, 1 + low, radius, 2)[0]


def _worst_in_box(pair_margins: PairMargins, origin: Tensor, widths: Tensor) -> Tensor:
    corner = _descent(pair_margins, origin[:, None]).sign_().mul_(widths)
    if not pair_margins.charts.rank:
        return corner
    moved = origin[:, None] + pair_margins.charts.to_basis(corner)
    return corner.lerp_(_descent(pair_margins, moved).sign_().mul_(widths), 0.7)
