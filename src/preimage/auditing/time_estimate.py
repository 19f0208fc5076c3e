"""How long an audit will take, said before it starts."""

import time
from itertools import pairwise

import torch
from torch import Tensor

from preimage.attacks.gradient import margin_pgd
from preimage.auditing import least_change
from preimage.auditing.gradients.diagnosis import Diagnosis
from preimage.auditing.gradients.views import View
from preimage.auditing.job import Job
from preimage.auditing.scheduler import Scheduler
from preimage.auditing.stages import stages_for
from preimage.auditing.stages.search import Search
from preimage.targets.calls import scores_of
from preimage.targets.model_state import all_seeded
from preimage.targets.target import Access

_PILOT_STEPS = 6
# Passes that are no stage's. For each image: to judge it, and for its least distance and PNG form.
_BOOKKEEPING = 25
_A_CONTROL = 300
# For each image that the diagnosis and the five signs are tested on.
_A_SAMPLE = 200
# Later stages have small batches, and do more than call the model.
_OVERHEAD = 1.3


def estimate_seconds(job: Job, shards: list[Tensor]) -> float:
    """From a short attack on a few images, which shows what a pass costs and how many survive."""
    size, target = min(job.settings.batch_size, 2 if job.is_large else 48), job.target
    has_gradient = target.offers == Access.GRADIENTS and not job.threat.is_spatial
    with all_seeded("estimate"):
        search = Search(job, job.referee(job.sample[0][:size], job.sample[1][:size], 1), job.pool)
        seconds = _pilot(search, (3 if job.is_large else _PILOT_STEPS) * has_gradient)
    if job.settings.certificates:
        search.proved = target.certify(search.referee.x, job.threat)
    # Until the diagnosis has run, the model is taken to be what it seems.
    view = View("scaled", target, target.module, draws=job.effort.eot_draws if job.draws > 1 else 1)
    flags = has_gradient, target.offers >= Access.SCORES
    search.diagnosis = Diagnosis([view], [], target.offers, *flags, is_sound=True)
    stages = [
        s for s in stages_for(job.threat) if s.level <= job.effort.level and s.applies(search)
    ]
    images = sum(map(len, shards))
    unproved, survivors = (len(i) / len(search.x) for i in (search.open, search.referee.survivors))
    total = min(survivors * images, job.effort.sample) * _A_SAMPLE * has_gradient
    for count in map(len, shards):
        for stage in stages:
            waiting = round(count * (survivors if stage.tests_proofs else unproved))
            each = stage.passes(search) if callable(stage.passes) else stage.passes
            total += Scheduler(search).block_size(stage, waiting) * each
        total += min(unproved * count, job.effort.controls) * _A_CONTROL
    total += 0 if job.has_radius else images * least_change.PASSES
    total = total * view.draws + images * _BOOKKEEPING * job.draws**0.5
    most = (job.settings.queries or torch.inf) * images
    return _OVERHEAD * seconds * min(total, most * (1 + has_gradient))


def _pilot(search: Search, steps: int) -> float:
    """Returns the seconds of a pass, in the quickest call: the first ones prepare kernels."""
    times = []

    def timed(x: Tensor) -> Tensor:
        times.append(time.perf_counter())
        return search.target(x)

    found, threat = search.x, search.threat
    if not threat.is_spatial:
        found = margin_pgd(timed, found, search.y, threat, steps=steps, confidence=None)
    for _ in range(0 if steps else 3):
        scores_of(timed, found)
    times.append(time.perf_counter())
    if not threat.is_spatial:
        search.referee.judge("pilot", found)
    return min(b - a for a, b in pairwise(times)) / (len(search.x) * (2 if steps else 1))


def announcement(seconds: float, budget: float) -> str:
    line = f"Estimate for one process: about {_spoken(seconds)}; longer if the gradients mislead."
    return line + (f" The audit stops after {_spoken(budget)}." if budget < torch.inf else "")


def _spoken(seconds: float) -> str:
    unit, size = next(
        (unit, size)
        for unit, size in [("days", 86400), ("h", 3600), ("min", 60), ("s", 1)]
        if seconds >= 2 * size or size == 1
    )
    return f"{max(1, round(seconds / size))} {unit}"
