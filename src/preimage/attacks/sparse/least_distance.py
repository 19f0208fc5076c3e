"""The fewest pixels, the least patch or the least L1 change that fools a model, by gradients."""

import torch
from torch import Tensor

from preimage.attacks.best import leads_of
from preimage.attacks.gradient import climb
from preimage.attacks.losses import margin
from preimage.attacks.sparse.steps import pull
from preimage.targets.calls import Model
from preimage.threats import Selective


def least_selection(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Selective,
    steps: int,
    targets: Tensor | None,
    start: Tensor | None,
) -> Tensor:
    """`least_distance` for these threats: dual averaging, at a radius that follows the margin."""
    point = x if start is None else start
    total, best, least = 3 * (point - x), x.clone(), x.new_full((len(x),), torch.inf)
    for index in range(steps + 1 if len(x) else 0):
        scores, gradient = climb(model, point, lambda s: margin(s, y, targets))
        size, is_wrong = threat.size(point - x), leads_of(scores, y) > 0
        is_better = is_wrong & (size < least)
        best[is_better], least = point[is_better], size.where(is_better, least)
        left = 1 - index / max(steps, 1)
        total += (left + 0.03) * pull(gradient, x)
        # Newton's step, as if the margin grew in proportion to the radius.
        lead, rise = margin(scores, y, targets).to(x), (gradient * (point - x)).flatten(1).sum(1)
        growth = (1 - lead / rise.clamp(min=1e-12)).nan_to_num(2).clamp(0.5, 2)
        radii = (size * growth * (1.002 + 0.05 * left**2)).where(size > 0, 2)
        if threat.is_sparse:
            radii = torch.minimum(radii.ceil(), least - 1)
        point = threat.within(x + total, x, radii.clamp(min=0))
    return best
