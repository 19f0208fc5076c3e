"""Adversarial images that still work once they are saved in 8 bits."""

import io
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from preimage.attacks.referee import Referee
from preimage.auditing.gradients.views import View
from preimage.auditing.stages.plan import adaptive_attack, propose
from preimage.reports.pictures import as_png
from preimage.threats import Threat, per_image


def _on_grid(candidates: Tensor, x: Tensor, threat: Threat) -> Tensor:
    """The nearest 8-bit images; where that leaves the threat, rounded towards x instead."""
    nearest = (candidates * 255).round() / 255
    towards = torch.where(
        candidates > x, (candidates * 255 + 1e-3).floor(), (candidates * 255 - 1e-3).ceil()
    )
    if threat.is_box:
        return nearest.where((nearest - x).abs() <= threat.radius + 1e-7, towards / 255)
    return nearest.where(per_image(threat.size(nearest - x) <= threat.radius, x), towards / 255)


def _through_png(images: Tensor) -> Tensor:
    decoded = [
        np.asarray(Image.open(io.BytesIO(as_png(image)))) for image in images.numpy(force=True)
    ]
    levels = torch.tensor(np.stack(decoded)).view(len(images), *images.shape[2:], -1)
    return levels.permute(0, 3, 1, 2).contiguous().to(images.device)


def eight_bit(referee: Referee, view: View, steps: int) -> tuple[Tensor, Tensor]:
    """The adversarials as bytes, and which of them lie in the threat and fool the model when they
    are read back from a PNG file.
    """
    x, y, threat = referee.x, referee.y, referee.threat
    levels, works = torch.zeros_like(x, dtype=torch.uint8), torch.zeros_like(y, dtype=torch.bool)
    left = ((referee.accuracy < 0.5) & (referee.clean >= 0.5)).nonzero()[:, 0]
    candidates = referee.adversarials[left]
    for is_retry in (False, True) if x.shape[1] in (1, 3) else ():
        if not len(left):
            break
        if is_retry:
            # Those that sat on the boundary are pushed further past it.
            attack = partial(adaptive_attack(view, steps), step_size=threat.radius / 4)
            start = referee.adversarials[left]
            candidates = propose(attack, x[left], y[left], threat, referee.batch_size, start=start)
        levels[left] = _through_png(_on_grid(candidates, x[left], threat))
        read_back = levels[left].to(x) / 255
        is_inside = threat.size(read_back - x[left]) <= threat.radius + 1e-7
        works[left] = is_inside & (referee.measure(read_back, y[left]) < 0.5)
        left = left[~works[left]]
    return levels, works
