"""How long an audit may take, said before it starts."""

import time

import torch
from torch import Tensor, nn

from preimage.auditing.effort import Effort
from preimage.targets.calls import scores_of
from preimage.targets.model_state import same_draws

_PASSES_A_GRADIENT = 3
_QUICK_SECONDS = 0.05


def estimate(model: nn.Module, x: Tensor, images: int, effort: Effort, budget: float | None) -> str:
    """A rough figure from the cost of a forward pass on a batch `x`."""
    with same_draws():
        started, scores = time.perf_counter(), scores_of(model, x[:1]).cpu()
        seconds = time.perf_counter() - started
        is_random = not torch.allclose(scores, scores_of(model, x[:1]).cpu(), 1e-3, 1e-5, True)
        if seconds < _QUICK_SECONDS:
            started, _ = time.perf_counter(), scores_of(model, x[:32]).cpu()
            seconds = (time.perf_counter() - started) / len(x[:32])
    sampled = min(images, effort.sample)
    checks = _PASSES_A_GRADIENT * 12 * effort.plain_steps + 2 * effort.screening_queries
    steps = effort.plain_steps + effort.steps * (2 + effort.rivals * 0.7 + effort.restarts)
    survivor = _PASSES_A_GRADIENT * steps * (effort.eot_draws if is_random else 1)
    survivor += 0 if is_random else effort.screening_queries + effort.queries / 4
    least = seconds * (sampled * checks / 4 + images * _PASSES_A_GRADIENT * effort.plain_steps / 2)
    most = seconds * (sampled * checks + images * survivor) + effort.queries * 1e-3
    line = (
        f"Estimate for one process: from {_spoken(least)}, if the images break at once, "
        f"to {_spoken(most)}, if they all resist."
    )
    return line + (f" The audit stops after {_spoken(budget)}." if budget else "")


def _spoken(seconds: float) -> str:
    unit, size = next(
        (unit, size)
        for unit, size in [("days", 86400), ("h", 3600), ("min", 60), ("s", 1)]
        if seconds >= 2 * size or size == 1
    )
    return f"{max(1, round(seconds / size))} {unit}"
