"""What an attack climbs. Each loss maps scores `[N, classes]`, labels and targets to `[N]`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from preimage.targets.criterion import aims

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def cross_entropy(scores: Tensor, y: Tensor, targets: Tensor | None = None) -> Tensor:
    if (targets := aims(y) if targets is None else targets) is None:
        return functional.cross_entropy(scores, y, reduction="none")
    return -functional.cross_entropy(scores, targets, reduction="none")


def leads(scores: Tensor, y: Tensor) -> Tensor:
    """`[N, classes]`: how far each class is ahead of the true one, which itself gets −∞.

    For a targeted `y`, only the target has a lead, over the best of the rest.
    """
    if (classes := aims(y)) is not None:
        lead = -margin(scores, classes)[:, None]
        return torch.full_like(scores, -torch.inf).scatter(1, classes[:, None], lead)
    return (scores - scores.gather(1, y[:, None])).scatter(1, y[:, None], -torch.inf)


def margin(scores: Tensor, y: Tensor, targets: Tensor | None = None) -> Tensor:
    """How far the target, or else the best rival, leads the true class. It never saturates."""
    ahead = leads(scores, y)
    return ahead.max(1).values if targets is None else ahead.gather(1, targets[:, None])[:, 0]


def confident_margin(scores: Tensor, y: Tensor, targets: Tensor | None = None) -> Tensor:
    """How far the target is ahead of every other class. Detectors miss examples that max this."""
    targets = leads(scores, y).argmax(1) if targets is None else targets
    return -margin(scores, targets)


def hinge(scores: Tensor, y: Tensor, targets: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Equation 10 of the inversion paper, on `scale` times the scores.

    The paper's code averages squared errors on [−1, 1]: for 784 pixels, its scale is 4 / 784.
    """
    return (1 + scale * leads(scores, y)).clamp(min=0).mean(1)
