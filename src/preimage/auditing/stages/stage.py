"""One attack of the audit, as data."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from preimage.auditing.stages.search import Search


@dataclass(frozen=True)
class Stage:
    name: str
    run: Callable[[Search, Tensor], Tensor | None]
    """Takes the indices of some survivors. Returns a candidate for each, or tells the referee."""
    applies: Callable[[Search], object]
    passes: Callable[[Search], float] | float
    """Through the model, forward plus backward, for an image that does not break."""
    share: Callable[[Search], float] | float = 1.0
    """Of the survivors, the nearest to breaking first. More follow for as long as that pays."""
    level: int = 0
    """The least effort that includes it: 0 is quick, 1 standard and 2 thorough."""
    tests_proofs: bool = False
    """Whether proved images get it too."""
    nearness: Callable[[Search], Tensor] = lambda search: search.best.leads
    """`[N]`: higher for an image that this stage is more likely to break."""
