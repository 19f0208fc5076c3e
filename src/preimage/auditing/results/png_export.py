"""Adversarial images that still work once they are saved in 8 bits."""

import torch
from torch import Tensor

from preimage.attacks.batches import Attack, propose
from preimage.attacks.referee import Referee
from preimage.threats import Threat, per_image


def _in_levels(x: Tensor) -> Tensor:
    """On the scale of 0 to 255, and exactly whole where the image came from 8 bits."""
    levels = x.cpu().double() * 255
    return levels.round().where((levels - levels.round()).abs() < 1e-4, levels)


def _is_inside(levels: Tensor, x: Tensor, threat: Threat) -> Tensor:
    if threat.is_spatial:  # Any file of a moved image is rounded, so that is within the threat.
        return torch.ones(len(x), dtype=torch.bool)
    return threat.size((levels - _in_levels(x)) / 255) <= threat.radius


def on_grid(candidates: Tensor, x: Tensor, threat: Threat) -> Tensor:
    """The nearest 8-bit images; where that leaves the threat, rounded towards x instead."""
    levels, clean = _in_levels(candidates), _in_levels(x)
    nearest, towards = levels.round(), torch.where(levels > clean, levels.floor(), levels.ceil())
    if threat.is_box:
        fits = (nearest - clean).abs() / 255 <= threat.radius
    else:
        fits = per_image(_is_inside(nearest, x, threat), x)
    return nearest.where(fits, towards).to(x) / 255


def eight_bit(referee: Referee, retry: Attack | None) -> tuple[Tensor, Tensor]:
    """The adversarials as bytes, and which of them lie in the threat and fool the model so.

    `retry` pushes those that sat on the boundary further past it.
    """
    x, y, threat = referee.x, referee.y, referee.threat
    levels, works = torch.zeros_like(x, dtype=torch.uint8), torch.zeros_like(y, dtype=torch.bool)
    left = ((referee.accuracy < 0.5) & (referee.clean * referee.accepted >= 0.5)).nonzero()[:, 0]
    for attack in (None, retry)[: 1 + bool(retry)] if x.shape[1] in (1, 3) else ():
        found = referee.adversarials[left]
        if attack:
            part = x[left].float(), y[left], threat, referee.batch_size
            found = propose(attack, *part, start=found.float())
        levels[left] = (on_grid(found, x[left], threat) * 255).round().byte()
        is_inside = _is_inside(levels[left].cpu().double(), x[left], threat).to(x.device)
        works[left] = is_inside & (referee.measure(levels[left].to(x) / 255, y[left]) < 0.5)
        left = left[~works[left]]
    return levels, works
