"""Attacks that follow the gradient: FGSM, BIM and PGD."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from preimage.attacks.best import Best
from preimage.attacks.losses import Loss, cross_entropy, margin
from preimage.attacks.sparse.steps import pull
from preimage.targets.calls import Model, checked, pull_back, scores_of, traced, with_gradients
from preimage.threats import Selective, Threat
from preimage.threats.l2 import unit


def climb(model: Model, x: Tensor, loss: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The scores at x, and the gradient there of the `loss` of the scores, without NaN."""
    live, scores = traced(model, x)
    with with_gradients():
        values = loss(scores)
    gradient = pull_back(values, live, torch.ones_like(values))
    return scores.detach(), gradient.nan_to_num(0, 1e30, -1e30)


def fgsm(
    model: Model, x: Tensor, y: Tensor, threat: str | Threat, *, loss: Loss = cross_entropy
) -> Tensor:
    """One step to the edge of the threat (Goodfellow et al., 2015)."""
    x, y, threat = checked(x, y, threat)
    _, gradient = climb(model, x, lambda scores: loss(scores, y, None))
    return threat.project(x + threat.radius * threat.steepest(gradient, x), x)


def bim(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 40,
    step_size: float | None = None,
    loss: Loss = cross_entropy,
) -> Tensor:
    """Repeated small steps from the clean image (Kurakin et al., 2017)."""
    return pgd(model, x, y, threat, steps=steps, step_size=step_size, loss=loss, start=x)


def pgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 40,
    step_size: float | None = None,
    loss: Loss = cross_entropy,
    targets: Tensor | None = None,
    start: Tensor | None = None,
    decay: bool = False,
    momentum: float = 0.0,
    confidence: float | None = 0.01,
) -> Tensor:
    """Projected gradient ascent from a random point in the threat, or `start` (Madry et al., 2018).

    The step is 2.5 radii over `steps`; with `decay`, it falls from one radius to almost nothing.
    An image stops once a rival leads by `confidence`, and otherwise yields its best point. With a
    `confidence` of None, every image takes all the steps and yields its last point.

    In L1, L0 and patches, the steps are summed before they are projected, in place of `momentum`.
    """
    x, y, threat = checked(x, y, threat)
    point = threat.random_point(x) if start is None else threat.project(start.detach().to(x), x)
    size = step_size or threat.radius * (1 if decay else 2.5 / max(steps, 1))
    best, velocity = Best(point, y, targets), torch.zeros_like(x)
    left = torch.arange(len(x), device=x.device)
    if isinstance(threat, Selective):
        velocity = point - x

    def objective(scores: Tensor) -> Tensor:
        return loss(scores, y[left].clone(), None if targets is None else targets[left].clone())

    for index in range(steps if len(x) else 0):
        scores, gradient = climb(model, point, objective)
        if (
            confidence is not None
            and (is_done := best.offer(point, scores, left) > confidence).any()
        ):
            left, x, point, gradient, velocity = (
                part[~is_done] for part in (left, x, point, gradient, velocity)
            )
            if not len(left):
                return best.points
        length = size * ((1 - index / steps) ** 1.5 + 0.01 if decay else 1)
        if isinstance(threat, Selective):
            velocity += length / (threat.radius or 1) * pull(gradient, x)
            point = threat.project(x + velocity, x)
            continue
        if momentum:
            gradient = velocity.mul_(momentum).add_(unit(gradient))
        point = threat.project(torch.add(point, threat.steepest(gradient, point), alpha=length), x)
    if confidence is None or not len(x):
        return point
    best.offer(point, scores_of(model, point), left)
    return best.points


# Stopping this far past the boundary leaves room for rounding to 8 bits.
SAFE_LEAD = 0.5
margin_pgd = partial(pgd, loss=margin, decay=True, momentum=0.6, confidence=SAFE_LEAD)
"""The settings that make a short run of PGD strongest."""
