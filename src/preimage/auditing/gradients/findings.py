"""What is wrong with a model's gradient, and where."""

from collections.abc import Iterable
from dataclasses import dataclass

from preimage.auditing.gradients.operations import Event

_MOST_CAUSES = 3
RANDOM_RANK = 9


@dataclass(frozen=True)
class Finding:
    fault: str
    """`missing`, `not finite`, `misleading`, `saturated`, `deceptive`, `random` or `detected`."""
    module: str
    """The path of the submodule; empty for the model's own `forward`."""
    cause: str
    remedy: str

    @property
    def summary(self) -> str:
        effect = {
            "missing": "leaves the gradient missing or zero",
            "not finite": "makes the gradient NaN or infinite",
            "misleading": "puts the gradient at odds with finite differences",
            "saturated": "saturates the scores",
            "deceptive": "misleads the attacks that rely on scores",
            "random": "makes the model random",
            "detected": "catches plain attacks, but not adaptive ones",
        }[self.fault]
        return f"{self.cause} {effect}"


def blame(events: Iterable[Event], module: str, otherwise: str) -> tuple[str, str]:
    """The submodule and the words for the most telling of `events`."""
    events = list(events)
    if not events:
        return module, otherwise
    # What is certain to cut a gradient is named in full; what merely might, only in its absence.
    rank = max(1, min(event.rank for event in events))
    telling = sorted((event for event in events if event.rank <= rank), key=lambda e: e.rank)
    places = {
        e.what + " in " + (e.module or "the model's forward"): e.line for e in reversed(telling)
    }
    named = [f"{place} ({line})" for place, line in reversed(places.items())]
    return telling[0].module, " and ".join(named[:_MOST_CAUSES])
