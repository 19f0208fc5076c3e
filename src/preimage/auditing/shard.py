"""The audit of one shard of the images, which needs nothing from any other."""

import math
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.batches import Attack
from preimage.auditing.checks import self_test
from preimage.auditing.checks.label_control import run_label_control
from preimage.auditing.checks.sanity import answers, count_unstable
from preimage.auditing.checks.signs import run_signs
from preimage.auditing.job import Job
from preimage.auditing.least_change import Findings, least_changes
from preimage.auditing.results.identity import boundary_probes
from preimage.auditing.results.png_export import eight_bit
from preimage.auditing.sampled_proofs import is_sampled, refuted, sampled_radii
from preimage.auditing.scheduler import Scheduler
from preimage.auditing.stages import stages_for
from preimage.auditing.stages.gradient import adaptive_attack
from preimage.auditing.stages.queries import nearer
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.spatial import try_random_poses
from preimage.errors import BrokenCertificate
from preimage.runtime.memory import release_freed_memory
from preimage.shards.result_store import Result
from preimage.targets.model_state import all_seeded
from preimage.targets.target import Access, OutOfQueries
from preimage.threats import Selective, Threat, per_image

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
    target, asked = job.target, job.queries
    if number:
        release_freed_memory()
    with all_seeded(job.settings.seed, "shard", number), target.allowed(cap):
        own = job if job.has_radius else job.at(job.threat.scaled(0))
        search = Search(own, own.referee(x, y), job.pool)
        referee, attack = search.referee, partial(_attack, has_signs=not number)
        is_sure = referee.accuracy == 1
        with target.allowed(target.limit - target.queries - _RESERVE * job.draws * len(x)):
            values, columns = attack(search) if job.has_radius else least_changes(search, attack)
            columns |= _export(search)
        columns["proved_radii"] = _proved_radii(search, is_sure)
        is_broken = (referee.distances <= columns["proved_radii"]) & (referee.distances > 0)
        if is_sampled(target):
            is_broken = refuted(target, referee, is_broken)
        if len(broken := is_broken.nonzero()[:, 0]):
            first = int(broken[0])
            raise BrokenCertificate(
                f"BROKEN CERTIFICATE: the model certified image {int(index[first])} at "
                f"{job.threat.norm}:{columns['proved_radii'][first]:.6g}, but "
                f"{referee.attacks[first]} changed its label; do not trust this model's proofs"
            )
        columns |= _record(search, columns.pop("probes"), values)
        columns.setdefault("tested", columns["robust"].clone())
    if search.is_diagnosed or not job.has_radius:
        diagnosis = search.diagnosis
        values["diagnosis"] = {
            "findings": [asdict(finding) for finding in dict.fromkeys(diagnosis.findings)],
            "has_no_gradient": diagnosis.has_no_gradient,
            "access": int(diagnosis.access),
            "queries": diagnosis.queries,
        }
    values |= {
        "attacks": referee.attacks,
        "queries": job.queries - asked,
        "device": str(job.device),
        "threads": torch.get_num_threads(),
    }
    return Result(values, {name: column.cpu() for name, column in columns.items()})


def _attack(search: Search, has_signs: bool) -> Findings:
    """The stages and their controls, which a cap on queries may cut short."""
    scheduler, referee, target = Scheduler(search), search.referee, search.target
    if search.job.settings.certificates and is_sampled(target):
        radii = sampled_radii(target, referee.x, referee.y, search.threat)
        search.proved = (radii > 0).to(search.proved)
    elif search.job.settings.certificates:
        search.proved = target.certify(referee.x, search.threat) & (referee.accuracy == 1)
    values: dict[str, Any] = {"is_tested": False, "tally": scheduler.tally}
    columns = {"plain": referee.accuracy.clone()}
    with suppress(OutOfQueries):
        if search.is_random or search.job.surrogates:
            _ = search.diagnosis
        scheduler.run(stages_for(search.threat)[:1])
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
    values["race"] = [len(scheduler.controls), scheduler.surprises]
    values["is_misled"] = search.is_misled
    columns["unsettled"] = _unsettled(scheduler) | (not values["is_tested"])
    return values, columns


def _export(search: Search) -> dict[str, Tensor]:
    """The examples as 8-bit images, and the points by which a later run knows the model."""
    levels, has_png, probes = search.x.byte() * 0, torch.zeros_like(search.proved), search.x[:0]
    view = search.view if search.is_diagnosed else search.target
    retry: Attack | None = adaptive_attack(search, view, 8, 0.25)
    if not search.job.has_radius:
        retry = _lengthened
    elif search.threat.is_spatial or (search.is_diagnosed and not search.diagnosis.has_gradient):
        retry = None
    with suppress(OutOfQueries):
        levels, has_png = eight_bit(search.referee, retry)
        probes = boundary_probes(search)
    return {"levels": levels, "has_png": has_png, "probes": probes}


def _lengthened(x: Tensor, y: Tensor, threat: Threat, start: Tensor) -> Tensor:
    return (start + 0.05 * (start - x) + (start - x).sign() / 510).clamp(0, 1)


def _proved_radii(search: Search, is_sure: Tensor) -> Tensor:
    """`[N]`, for the images that the model is sure to get right; for the curve, in eighths."""
    job, x = search.job, search.referee.x
    radii = search.proved.cpu().double() * search.threat.radius
    if job.settings.certificates and is_sampled(job.target):
        index = ((radii == 0) & (search.referee.clean.cpu() > 0.5)).nonzero()[:, 0]
        found = sampled_radii(job.target, x[index], search.referee.y[index], job.threat.norm)
        most = CURVE_SHARES[-2] * search.threat.radius if job.has_radius else math.inf
        return radii.index_copy(0, index, found.clamp(max=most))
    if job.settings.certificates and not job.has_radius:
        return job.target.proved_radii(x, job.threat) * is_sure.cpu()
    for share in reversed(CURVE_SHARES[1:-1]) if job.settings.certificates else ():
        if len(index := ((radii == 0) & is_sure.cpu()).nonzero()[:, 0]):
            within = search.threat.scaled(share)
            radii[index] = job.target.certify(x[index], within).cpu().double() * within.radius
    return radii


def _control(scheduler: Scheduler) -> dict[str, Any]:
    """The label control and the self-test. If either fails, the survivors are attacked anew."""
    search = scheduler.search
    claimed = search.open[search.referee.accuracy[search.open] >= 0.5]
    if not len(claimed):
        return {}
    sample = claimed[torch.randperm(len(claimed))[: search.effort.controls]]
    if search.threat.is_spatial:
        return {"label_control": [len(sample), try_random_poses(search, sample)]}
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
    if search.threat.is_spatial:
        return ~search.queried
    if search.access == Access.GRADIENTS:
        return torch.full_like(search.proved, scheduler.is_capped)
    if search.access == Access.SCORES:
        return ~search.queried
    if isinstance(search.threat, Selective):
        # Here a search by labels can end many times too far off, so no margin is believed.
        return torch.ones_like(search.proved)
    is_far = search.referee.distances > _LABEL_SLACK * search.threat.radius
    return ~(search.queried & is_far.to(search.queried))


def _shrink(search: Search) -> None:
    """Look for smaller changes than those that broke each image, for the curve."""
    referee = search.referee
    is_broken = (referee.distances > 0) & (referee.distances <= search.threat.radius)
    index = is_broken.nonzero()[:, 0].to(search.y.device)
    if search.is_random or search.threat.is_spatial or not len(index):
        return
    if search.target.has_detector or (search.is_diagnosed and search.access < Access.GRADIENTS):
        found = nearer(search, referee.closest[index].float(), index, 4)
    else:
        view = search.view if search.is_diagnosed else search.target
        steps = 2 if search.job.is_large else 6
        found = search.propose(partial(attacks.least_distance, view, steps=steps), index)
    referee.observe("least distance", found, index)


def _record(search: Search, probes: Tensor, values: dict[str, Any]) -> dict[str, Tensor]:
    """The outcomes, and the answers by which a later run can tell that it has the same model."""
    referee, target = search.referee, search.target
    is_attacked = referee.accuracy < referee.clean * referee.accepted
    attacked = referee.adversarials.where(per_image(is_attacked, search.x), search.best.points)
    probes = torch.cat([attacked, probes.to(attacked)])
    seen = answers(target, torch.cat([probes, referee.x]), referee.draws)
    values["unstable"] = count_unstable(target, referee, probes, seen)
    return {
        "clean": referee.clean,
        "accepted": referee.accepted,
        "robust": referee.outcomes(),
        "proved": search.proved,
        "distances": referee.distances,
        "predictions": seen[0, : len(attacked), :-1].argmax(1),
        "labels": seen[0, len(probes) :, :-1].argmax(1),
        "adversarials": referee.adversarials,
        "probes": probes,
        "answers": seen,
    }
