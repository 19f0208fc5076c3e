"""The audit of one shard of the images, which needs nothing from any other."""

import math
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.boundary import bisect
from preimage.auditing.checks import self_test
from preimage.auditing.checks.label_control import run_label_control
from preimage.auditing.checks.sanity import answers, count_unstable
from preimage.auditing.checks.signs import run_signs
from preimage.auditing.job import Job
from preimage.auditing.results.identity import boundary_probes
from preimage.auditing.results.png_export import eight_bit
from preimage.auditing.scheduler import Scheduler
from preimage.auditing.stages.gradient import PLAIN, adaptive_attack
from preimage.auditing.stages.search import Search
from preimage.errors import BrokenCertificate
from preimage.shards.result_store import Result
from preimage.targets.model_state import all_seeded
from preimage.targets.target import Access, OutOfQueries
from preimage.threats import per_image

CURVE_SHARES = tuple(step / 8 for step in range(9))
# What it takes to judge and record an image, which a cap on queries must leave room for.
_RESERVE = 6
# A search by labels ends further off than the least distance; this much further is believed.
_LABEL_SLACK = 2


class Shard:
    """The images numbered `index`. They are copied only to be attacked, or sent to a worker."""

    def __init__(self, x: Tensor, y: Tensor, index: Tensor, rows: Tensor | None = None) -> None:
        self.x, self.y, self.index, self.rows = x, y, index, index if rows is None else rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (*self.take(), self.index.clone(), torch.arange(len(self.index)))

    def take(self) -> tuple[Tensor, Tensor]:
        return self.x[self.rows], self.y[self.rows]


def audit_shard(job: Job, number: int, images: Shard, cap: float) -> Result:
    """Attack the `images` in at most `cap` queries. Shard 0 also bears the five signs."""
    (x, y), index = images.take(), images.index
    target, asked, was_diagnosed = job.target, job.target.queries, "diagnosis" in vars(job)
    with all_seeded(job.settings.seed, "shard", number), target.allowed(cap):
        search = Search(job, job.referee(x, y), job.pool)
        referee = search.referee
        if job.settings.certificates:
            search.proved = target.certify(referee.x, job.threat) & (referee.accuracy == 1)
        with target.allowed(target.limit - target.queries - _RESERVE * job.draws * len(x)):
            values, columns = _attack(search, has_signs=not number)
        if len(broken := (search.proved & (referee.accuracy < 0.5)).nonzero()[:, 0]):
            first = int(broken[0])
            raise BrokenCertificate(
                f"BROKEN CERTIFICATE: the model certified image {int(index[first])} at "
                f"{job.threat}, but {referee.attacks[first]} changed its label; "
                "do not trust this model's proofs"
            )
        columns |= _record(search, columns.pop("probes"), values)
    if search.is_diagnosed:
        diagnosis = search.diagnosis
        asked += 0 if was_diagnosed else diagnosis.queries
        values["diagnosis"] = {
            "findings": [asdict(finding) for finding in dict.fromkeys(diagnosis.findings)],
            "has_no_gradient": diagnosis.has_no_gradient,
            "access": int(diagnosis.access),
            "queries": diagnosis.queries,
        }
    values |= {
        "attacks": referee.attacks,
        "queries": target.queries - asked,
        "device": str(job.device),
        "threads": torch.get_num_threads(),
    }
    return Result(values, {name: column.cpu() for name, column in columns.items()})


def _attack(search: Search, has_signs: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """All that may be cut short by a cap on queries."""
    scheduler, referee, target = Scheduler(search), search.referee, search.target
    values: dict[str, Any] = {"is_tested": False, "tally": scheduler.tally}
    columns = {"plain": referee.accuracy.clone(), "probes": search.x[:0]}
    columns |= {
        "levels": torch.zeros_like(search.x).byte(),
        "has_png": torch.zeros_like(search.proved),
    }
    with suppress(OutOfQueries):
        if search.is_random or search.job.surrogates:
            _ = search.diagnosis
        scheduler.run([PLAIN])
        columns["plain"] = referee.outcomes()
        if has_signs:
            values["checks"] = [asdict(check) for check in run_signs(search)]
        if search.threat.radius:
            # The controls and the self-test need their part of the queries.
            share = 1 - min(0.4, 0.02 + 0.5 * search.effort.controls / len(search.x))
            with target.allowed(share * (target.limit - target.queries)):
                scheduler.run()
            values |= _control(scheduler)
        values["is_tested"] = True
        _shrink(search)
        view = search.view if search.is_diagnosed else target
        has_gradient = not search.is_diagnosed or search.diagnosis.has_gradient
        retry = adaptive_attack(search, view, 8, 0.25) if has_gradient else None
        columns["levels"], columns["has_png"] = eight_bit(referee, retry)
        columns["probes"] = boundary_probes(search)
    values["race"] = [len(scheduler.controls), scheduler.surprises]
    values["is_misled"] = search.is_misled
    columns["unsettled"] = _unsettled(scheduler) | (not values["is_tested"])
    return values, columns


def _control(scheduler: Scheduler) -> dict[str, Any]:
    """The label control and the self-test. If either fails, the survivors are attacked anew."""
    search = scheduler.search
    claimed = search.open[search.referee.accuracy[search.open] >= 0.5]
    if not len(claimed):
        return {}
    sample = claimed[torch.randperm(len(claimed))[: search.effort.controls]]
    by_labels, by_hints = run_label_control(search, sample)
    planted = self_test.plant(search, sample)
    count, missed = (len(planted.x), self_test.count_missed(planted, False)) if planted else (0, 0)
    # The hinted search is a fair attack in its own right, so one success may be luck.
    is_fooled = (
        by_labels > (len(sample) // 4 if search.is_random else 0) or by_hints > len(sample) // 4
    )
    if search.access > Access.LABELS and (is_fooled or missed > (1 - self_test.PASS_SHARE) * count):
        search.is_misled = True
        scheduler.run()
        missed = self_test.count_missed(planted, True) if planted else 0
    unplanted = int((search.referee.distances[sample.cpu()] == math.inf).sum())
    return {
        "label_control": [len(sample), by_labels + by_hints],
        "self_test": [count, missed, unplanted],
    }


def _unsettled(scheduler: Scheduler) -> Tensor:
    """bool `[N]`: where a failure of the attacks says little, since they lacked a gradient."""
    search = scheduler.search
    if not search.is_diagnosed or not search.threat.radius:
        return torch.zeros_like(search.proved)
    if search.access == Access.GRADIENTS:
        return torch.full_like(search.proved, scheduler.is_capped)
    if search.access == Access.SCORES:
        return ~search.queried
    is_far = search.referee.distances > _LABEL_SLACK * search.threat.radius
    return ~(search.queried & is_far.to(search.queried))


def _shrink(search: Search) -> None:
    """Look for smaller changes than those that broke each image, for the curve."""
    referee = search.referee
    is_broken = (referee.distances > 0) & (referee.distances <= search.threat.radius)
    index = is_broken.nonzero()[:, 0].to(search.y.device)
    if search.is_random or not len(index):
        return
    if search.target.has_detector or (search.is_diagnosed and search.access < Access.GRADIENTS):
        found = bisect(referee.fools, search.x[index], referee.closest[index].float(), index, 4)[1]
    else:
        view = search.view if search.is_diagnosed else search.target
        found = search.propose(lambda *given: attacks.least_distance(view, *given, steps=6), index)
    referee.observe("least distance", found, index)


def _record(search: Search, probes: Tensor, values: dict[str, Any]) -> dict[str, Tensor]:
    """The outcomes, and the answers by which a later run can tell that it has the same model."""
    referee, target = search.referee, search.target
    is_attacked = referee.accuracy < referee.clean * referee.accepted
    attacked = referee.adversarials.where(per_image(is_attacked, search.x), search.best.points)
    probes = torch.cat([attacked, probes.to(attacked)])
    seen = answers(target, torch.cat([probes, referee.x]), referee.draws)
    values["unstable"] = count_unstable(target, referee, probes, seen)
    proved_shares = search.proved.float()
    for share in reversed(CURVE_SHARES[:-1]) if search.job.settings.certificates else ():
        index = ((proved_shares == 0) & (referee.clean * referee.accepted == 1)).nonzero()[:, 0]
        if len(index) and share:
            within = search.threat.scaled(share)
            proved_shares[index] = target.certify(referee.x[index], within) * share
    return {
        "clean": referee.clean,
        "accepted": referee.accepted,
        "robust": referee.outcomes(),
        "proved": search.proved,
        "proved_shares": proved_shares,
        "distances": referee.distances,
        "predictions": seen[0, : len(attacked), :-1].argmax(1),
        "adversarials": referee.adversarials,
        "probes": probes,
        "answers": seen,
    }
