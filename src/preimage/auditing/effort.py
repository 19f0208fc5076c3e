"""How hard an audit tries."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    level: int
    """A stage runs if its own level is no higher."""
    breadth: float = 1.0
    """A factor on the share of the survivors that each stage is given."""
    plain_steps: int = 40
    eot_draws: int = 8
    sample: int = 32
    """The images that the five signs are tested on."""
    examples: int = 4000
    """To fit a surrogate."""
    controls: int = 12
    """Survivors in each shard that get the label control, and an example planted near them."""
    queries: int = 40_000
    """The most that one attack without gradients spends on an image."""


EFFORTS = {
    "quick": Effort(0, 1, 20, eot_draws=4, sample=12, examples=200, controls=4, queries=7000),
    "standard": Effort(1),
    "thorough": Effort(2, math.inf, eot_draws=20, sample=64, controls=24, queries=160_000),
}
