"""The audit's test of itself (after Zimmermann et al., 2022).

On top of the model's scores we put a two-class readout for which one sampled point in the threat is
adversarial. Attacks that cannot find a planted example say nothing by finding no real one.
"""

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.gradient import margin_pgd
from preimage.attacks.libraries import square_fits
from preimage.attacks.losses import margin
from preimage.auditing.checks.signs import Check
from preimage.auditing.effort import Effort
from preimage.auditing.gradients.views import View
from preimage.targets.calls import Model, scores_of
from preimage.threats import Threat

NAME = "planted adversarial examples are missed"
NOT_NEEDED = Check(NAME, False, "Not needed: no image is called robust for want of an attack.")
NOT_REACHED = Check(NAME, False, "Not run: the audit was stopped first.")
_PASS_SHARE = 0.9
# A model may be truly constant within the threat; a larger one then tests the same attacks.
_WIDENINGS = (1, 2, 4)


def self_test(view: View, x: Tensor, threat: Threat, effort: Effort, batch_size: int) -> Check:
    """Plant an example near each of `x`, the images that the audit is about to call robust."""
    samples = effort.plant_samples if batch_size >= 64 else min(effort.plant_samples, 32)
    planted = found = 0
    for image in x[: effort.plants].split(1):
        for within in map(threat.scaled, _WIDENINGS):
            if readout := _plant(view, image, within, samples, batch_size):
                planted += 1
                found += _is_found(readout, image, within, effort, samples)
                break
    if 2 * planted < min(len(x), effort.plants):
        return Check(
            NAME, True, "Nothing could be planted: the scores do not respond to the image."
        )
    evidence = f"The attacks found {found} of {planted} planted examples."
    return Check(NAME, found < _PASS_SHARE * planted, evidence)


def _plant(
    view: View, image: Tensor, threat: Threat, samples: int, batch_size: int
) -> Model | None:
    """A model that calls `image` and all but one of `samples` points around it class 0."""
    points = (
        threat.random_edge(image.expand(len(part), -1, -1, -1))
        for part in torch.arange(samples).split(batch_size)
    )
    scores = torch.cat([scores_of(view, image), *(scores_of(view, part) for part in points)])
    scores = (scores - scores.mean(1, keepdim=True)).nan_to_num(0, 0, 0)
    # Seen from the clean image, the furthest point is also the furthest in its own direction.
    offsets = scores - scores[0]
    direction = offsets[offsets.norm(dim=1).argmax()]
    heights = scores @ direction
    (top, second), _ = heights.topk(2)
    if not top - second > 1e-6 * (heights.abs().max() + 1e-6):
        return None

    def readout(x: Tensor) -> Tensor:
        height = (view(x) @ direction - (top + second) / 2) / (top - heights[0])
        return torch.stack([-height, height], 1)

    return readout


def _is_found(readout: Model, image: Tensor, threat: Threat, effort: Effort, samples: int) -> bool:
    y = image.new_zeros(1, dtype=torch.long)

    def fools(point: Tensor) -> bool:
        return bool(margin(scores_of(readout, point), y) > 0)

    # As in the plan, one short run and then longer restarts.
    lengths = [effort.steps] + [2 * effort.steps] * effort.restarts
    if any(fools(margin_pgd(readout, image, y, threat, steps=steps)) for steps in lengths):
        return True
    # Fewer queries than samples, so that luck alone cannot pass the test.
    can_query = square_fits(image, threat)
    return can_query and fools(attacks.square(readout, image, y, threat, queries=samples * 3 // 4))
