"""The least change that fools a model, found by gradients."""

import torch
from torch import Tensor

from preimage.attacks.best import leads_of
from preimage.attacks.gradient import climb
from preimage.attacks.losses import margin
from preimage.attacks.sparse.least_distance import least_selection
from preimage.targets.calls import Model, checked, scores_of
from preimage.threats import Selective, Threat, per_image


def least_distance(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 100,
    targets: Tensor | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """The closest point that was found to fool the model, in the threat's norm; else the image.

    The threat's radius plays no part. As in FMN (Pintor et al., 2021), each image has a radius of
    its own. Here Newton's method on the margin moves it, and the change turns towards the steepest
    direction by a share that falls.
    """
    x, y, threat = checked(x, y, threat)
    if isinstance(threat, Selective):
        return least_selection(model, x, y, threat, steps, targets, start)
    point, velocity = (x if start is None else start).clone(), torch.zeros_like(x)
    best, least = x.clone(), x.new_full((len(x),), torch.inf)

    def keep(scores: Tensor) -> None:
        size = threat.size(point - x).where(leads_of(scores, y) > 0, torch.inf)
        best[size < least] = point[size < least]
        torch.minimum(least, size, out=least)

    for index in range(steps if len(x) else 0):
        scores, gradient = climb(model, point, lambda s: margin(s, y, targets))
        keep(scores)
        left = 1 - index / steps
        share = 1.0 if start is None and not index else 0.5 * left**2 + 0.01
        velocity.lerp_(gradient, 1.0 if not index else 0.5)
        size = per_image(threat.size(point - x), x)
        aim = threat.steepest(velocity, x)
        # What [0, 1] cuts off is not lost: the others move further.
        reach = size.where(size > 0, 1e-3)
        aim = (x + reach * aim).clamp_(0, 1) - x
        aim /= per_image(threat.size(aim), x).clamp(min=1e-12)
        direction = ((point - x) / size.clamp(min=1e-12)).lerp_(aim, share)
        slope = (gradient * direction).flatten(1).sum(1)
        at_x = margin(scores, y, targets).to(x) - (gradient * (point - x)).flatten(1).sum(1)
        length = per_image(-at_x / slope, x) * (1 + 0.05 * left**2 + 0.002)
        length = length.where(per_image(slope > 0, x), 1.2 * size).nan_to_num_(0)
        length = length.where(size == 0, length.clamp(0.5 * size, 2 * size))
        point = (x + length.clamp(min=0) * direction).clamp_(0, 1)
    if len(x):
        keep(scores_of(model, point))
    return best
