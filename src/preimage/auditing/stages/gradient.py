"""The stages that follow a gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.batches import Attack
from preimage.attacks.gradient import SAFE_LEAD, margin_pgd
from preimage.attacks.losses import confident_margin, cross_entropy, margin
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.targets.calls import Model
from preimage.targets.target import Access
from preimage.threats import Threat

_RANDOM_CONFIDENCE = 4.0
_SMOOTH_SHARE = 0.4


def has_gradient(search: Search) -> bool:
    return search.diagnosis.has_gradient


def plain_attack(search: Search) -> Attack:
    """What people run: PGD on the cross-entropy of the model as it is."""
    steps, confidence = search.effort.plain_steps, None if search.is_random else 0.01
    return partial(attacks.pgd, search.target, steps=steps, confidence=confidence)


def adaptive_attack(search: Search, view: Model, steps: int, step: float = 1.0) -> Attack:
    """PGD on the margin, whose first step is `step` radii long."""
    has_detector = search.target.has_detector
    # A mistake that a detector catches is no reason to stop, nor is a narrow lead over a few draws.
    confidence = (
        torch.inf if has_detector else _RANDOM_CONFIDENCE if search.is_random else SAFE_LEAD
    )
    return partial(
        margin_pgd,
        view,
        steps=steps,
        step_size=step * search.threat.radius,
        momentum=0.6 if search.is_random else 0.3,
        loss=confident_margin if has_detector else margin,
        confidence=None if search.is_random else confidence,
    )


def smoothed_attack(search: Search, steps: int, noise: float = 0) -> Attack:
    """Long steps on a smoothed surface, which pass the local optima, and then the exact one.

    The surface is the softened view's, at points that are moved by `noise` radii.
    """
    first, smooth = round(_SMOOTH_SHARE * steps), search.diagnosis.softened

    def noisy(x: Tensor) -> Tensor:
        point = x.detach()
        return smooth(x + noise * (search.threat.random_point(point) - point))

    def attack(x: Tensor, y: Tensor, threat: Threat, **given: Tensor) -> Tensor:
        coarse = adaptive_attack(search, noisy if noise else smooth, first, 1.5)
        start = coarse(x, y, threat, decay=False, confidence=None, **given)
        fine = adaptive_attack(search, search.diagnosis.exact[0], steps - first)
        return fine(x, y, threat, **given | {"start": start})

    return attack


def attack_pairs(
    search: Search, index: Tensor, rows: Tensor, attack: Attack, goes_on: bool
) -> Tensor:
    """Attack the pairs at `rows [len(index), K]`, and return each image's best result."""
    pairs, images, flat = search.pairs, index.repeat_interleave(rows.shape[1]), rows.flatten()
    columns = {"targets": search.rivals.flatten()[flat]}
    found = search.propose(
        attack, images, **columns, **{"start": pairs.points[flat]} if goes_on else {}
    )
    scores = search.scores(found)
    # A pair may have several starts, which are offered in turn.
    turns = torch.arange(len(flat), device=flat.device).view_as(rows)
    reached = torch.stack([pairs.offer(found[t], scores[t], flat[t]) for t in turns.T], 1)
    return found[turns.gather(1, reached.argmax(1, keepdim=True))[:, 0]]


def rivals(
    name: str,
    count: int,
    steps: int,
    share: float,
    *,
    starts: int = 0,
    noise: float = 0,
    is_second_view: bool = False,
    level: int = 0,
) -> Stage:
    """`steps` for each of an image's `count` nearest rivals: from that many fresh `starts`, or else
    from where they stand.
    """

    def run(search: Search, index: Tensor) -> Tensor:
        rows = search.nearest_pairs(index, count).repeat(1, max(starts, 1))
        if is_second_view:
            attack = adaptive_attack(search, search.diagnosis.exact[1], steps)
        elif starts:
            attack = smoothed_attack(search, steps, noise)
        else:
            attack = adaptive_attack(search, search.diagnosis.exact[0], steps, 0.5)
        return attack_pairs(search, index, rows, attack, goes_on=not starts)

    def applies(search: Search) -> bool:
        return has_gradient(search) and (not is_second_view or len(search.diagnosis.exact) > 1)

    def passes(search: Search) -> float:
        return min(count, search.rival_count) * max(starts, 1) * (2 * steps + 2)

    return Stage(name, run, applies, passes, share, level)


def _whole(attack: Callable[[Search], Attack]) -> Callable[[Search, Tensor], Tensor]:
    return lambda search, index: search.propose(attack(search), index)


PLAIN = Stage(
    "plain PGD",
    _whole(plain_attack),
    lambda search: search.target.offers == Access.GRADIENTS,
    lambda search: 2 * search.effort.plain_steps,
    tests_proofs=True,
)
MARGIN = Stage(
    "PGD on the margin",
    _whole(lambda search: smoothed_attack(search, 20 if search.is_random else 12)),
    has_gradient,
    26,
    tests_proofs=True,
)
# The expected margin can be won by a few large draws; the expected loss cannot.
EXPECTED_LOSS = Stage(
    "PGD on the expected loss",
    _whole(lambda search: partial(adaptive_attack(search, search.view, 40), loss=cross_entropy)),
    lambda search: search.is_random and has_gradient(search),
    80,
    share=0.2,
    level=1,
)
AUTOATTACK = Stage(
    "AutoAttack",
    _whole(lambda search: partial(attacks.autoattack, search.target)),
    lambda search: (
        search.threat.library_name
        and search.target.offers == Access.GRADIENTS
        and search.job.settings.target is None
    ),
    9000,
    level=2,
)
