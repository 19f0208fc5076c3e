"""How long an audit will take, said before it starts."""

import time

import torch
from torch import Tensor

from preimage.attacks.gradient import margin_pgd
from preimage.auditing.gradients.diagnosis import Diagnosis
from preimage.auditing.gradients.views import View
from preimage.auditing.job import Job
from preimage.auditing.scheduler import Scheduler
from preimage.auditing.stages import STAGES
from preimage.auditing.stages.search import Search
from preimage.targets.model_state import all_seeded
from preimage.targets.target import Access

_PILOT_STEPS = 4
# Passes for each image that are no stage's: judging it, its least distance, and its PNG form.
_BOOKKEEPING = 25
_PASSES_A_CONTROL = 450


def estimate_seconds(job: Job, shards: list[Tensor]) -> float:
    """From a short attack on a few images, which shows what a pass costs and how many survive."""
    size, target = min(job.settings.batch_size, 48), job.target
    with all_seeded("estimate"):
        search = Search(job, job.referee(job.sample[0][:size], job.sample[1][:size], 1), job.pool)
        started, asked = time.perf_counter(), target.queries
        has_gradient = target.offers == Access.GRADIENTS
        x, y = search.x, search.y
        found = margin_pgd(
            target, x, y, job.threat, steps=_PILOT_STEPS * has_gradient, confidence=None
        )
        search.referee.judge("pilot", found)
        passes = target.queries - asked + has_gradient * _PILOT_STEPS * len(x)
        seconds = (time.perf_counter() - started) / passes
    if job.settings.certificates:
        search.proved = target.certify(search.referee.x, job.threat)
    # Until the diagnosis has run, the model is taken to be what it seems.
    view = View("scaled", target, target.module, draws=job.effort.eot_draws if job.draws > 1 else 1)
    flags = has_gradient, target.offers >= Access.SCORES
    search.diagnosis = Diagnosis([view, view], [], target.offers, *flags, is_sound=True)
    search.square.leads = search.best.leads = search.clean_leads.amax(1)
    stages = [s for s in STAGES if s.level <= job.effort.level and s.applies(search)]
    total = 0.0
    for shard in shards:
        unproved, survivors = (
            len(i) / len(x) * len(shard) for i in (search.open, search.referee.survivors)
        )
        for stage in stages:
            count = round(survivors if stage.tests_proofs else unproved)
            each = stage.passes(search) if callable(stage.passes) else stage.passes
            total += Scheduler(search).block_size(stage, count) * each * view.draws
        total += len(shard) * _BOOKKEEPING * job.draws**0.5
        total += min(unproved, job.effort.controls) * _PASSES_A_CONTROL * view.draws
    most = (job.settings.queries or torch.inf) * sum(map(len, shards))
    return seconds * min(total, most * (1 + has_gradient))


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
