"""Attacking a detector that only answers yes or no.

It nearly always ends by comparing a number with a threshold, and that number has a gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from preimage.attacks.gradient import climb
from preimage.attacks.losses import margin
from preimage.attacks.sparse.steps import pull
from preimage.auditing.gradients.operations import name_of
from preimage.auditing.results.png_export import on_grid
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.protocols import Rejects
from preimage.targets.calls import Model
from preimage.threats import L2, Selective, Threat, per_image
from preimage.threats.l2 import unit

_SIGNS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}


class _Comparisons(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.gaps: list[Tensor] = []

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, _ = name_of(func)
        if name in _SIGNS and len(args) == 2 and args[0].is_floating_point():
            self.gaps.append(_SIGNS[name] * (args[0] - args[1]))
        return func(*args, **(kwargs or {}))


def suspicion(model: Rejects, x: Tensor) -> Tensor:
    """`[N]`, above 0 where `model` rejects x: the gap in the comparison that decided so."""
    with _Comparisons() as comparisons:
        is_rejected = model.rejects(x)
    for gap in reversed(comparisons.gaps):
        for signed in (gap.flatten(), -gap.flatten()) if gap.numel() == len(x) else ():
            if torch.equal(signed > 0, is_rejected):
                return signed
    return is_rejected.float() - 0.5


def evade(
    view: Model,
    model: Rejects,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    steps: int,
    targets: Tensor,
) -> Tensor:
    """Climb the margin while the label is right, and lower the suspicion while it is too high."""
    point, found = x.clone(), x.clone()
    velocity, total = torch.zeros_like(x), torch.zeros_like(x)
    left = torch.arange(len(x), device=x.device)
    for index in range(steps):
        labels, aims = y[left], targets[left]
        scores, uphill = climb(view, point, lambda s: margin(s, labels, aims))  # noqa: B023
        alarms, calmer = climb(
            lambda p: suspicion(model, p)[:, None].expand(-1, 2), point, lambda s: -s[:, 0]
        )
        is_wrong, is_caught = margin(scores, labels) > 0.05, alarms[:, 0] > 0
        found[left] = point
        direction = per_image(torch.where(is_wrong, 0.3, 1), x) * unit(uphill)
        direction += per_image(torch.where(is_caught, 1, 0.2), x) * unit(calmer)
        velocity = 0.7 * velocity + direction
        # Unlike signs, a step in proportion to the gradient leaves idle pixels alone, and so
        # gives a detector less to see.
        reach = threat.radius * (x[0].numel() ** 0.5 / 2 if threat.is_box else 1)
        length = reach * (0.2 * (1 - index / steps) + 0.01)
        if isinstance(threat, Selective):
            total[left] += length / threat.radius * pull(velocity, x[left])
            point = threat.project(x[left] + total[left], x[left])
        else:
            point = threat.project(point + length * L2(1).steepest(velocity, point), x[left])
        going = ~is_wrong | is_caught
        left, point, velocity = left[going], point[going], velocity[going]
        if not len(left):
            break
    return found


def evasion(name: str, place: int, level: int) -> Stage:
    """Towards the rival that has come `place`-th nearest, counting from 0."""

    def run(search: Search, index: Tensor) -> Tensor:
        attack = partial(evade, search.view, search.target, steps=100)
        return search.propose(attack, index, targets=search.nearest_rival(index, place))

    def applies(search: Search) -> bool:
        return search.target.has_detector and search.diagnosis.has_gradient

    return Stage(name, run, applies, 400, level=level)


# A detector may be noticing only that an attack's pixels are not those of an 8-bit file.
EIGHT_BITS = Stage(
    "rounding to 8 bits",
    lambda search, index: on_grid(search.best.points[index], search.x[index], search.threat),
    lambda search: search.target.has_detector,
    1,
)
