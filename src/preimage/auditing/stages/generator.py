"""The stages that go through the generator of a model that inverts one."""

from functools import partial
from typing import Any

from torch import Tensor

from preimage import attacks
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.protocols import Generates, Inverts


def _module(search: Search) -> Any:
    """The model, if its generator makes images on the scale of the audited ones."""
    return None if search.target.normalisation else search.target.module


def _descend(search: Search, index: Tensor) -> Tensor:
    attack = partial(attacks.latent_descent, search.view, inverter=_module(search), rounds=2)
    return search.propose(attack, index)


def joint(name: str, place: int, steps: int, level: int) -> Stage:
    """Towards the rival that has come `place`-th nearest, counting from 0."""

    def run(search: Search, index: Tensor) -> Tensor:
        attack = partial(attacks.joint, search.view, generator=_module(search), steps=steps)
        return search.propose(attack, index, targets=search.nearest_rival(index, place))

    return Stage(name, run, lambda s: isinstance(_module(s), Generates), 3 * steps, level=level)


LATENT_DESCENT = Stage(
    "latent descent", _descend, lambda s: isinstance(_module(s), Inverts), 20, 0.3
)
