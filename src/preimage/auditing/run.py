"""The audit of one threat: probe the model, run the shards, and sum up."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from preimage.auditing.checks import near_chance, sanity
from preimage.auditing.job import Job
from preimage.auditing.least_change import typical_threat
from preimage.auditing.results import identity
from preimage.auditing.results.aggregate import aggregate
from preimage.auditing.results.evidence import Evidence
from preimage.auditing.results.report import Report
from preimage.auditing.shard import Shard, audit_shard
from preimage.auditing.time_estimate import announcement, estimate_seconds
from preimage.errors import Error
from preimage.runtime import deadline
from preimage.shards.result_store import ResultStore
from preimage.shards.runner import Runner, Where
from preimage.targets.function import Unavailable
from preimage.targets.model_state import all_seeded
from preimage.targets.target import OutOfQueries

CTRL_C = "Ctrl-C"


@dataclass(frozen=True)
class Run:
    """What the threats of one audit share."""

    x: Tensor
    y: Tensor
    goals: Tensor
    """The labels, or the targets: see `targets.criterion`."""
    order: Tensor
    """Of all the images. Every prefix is a fair sample, and so is every shard."""
    is_audited: Tensor
    notes: list[str]
    files: Sequence[str] | None
    where: Where
    device: str | torch.device | None
    overwrite: bool
    progress: bool

    def audit(self, job: Job, folder: Path | None) -> Report:
        order = self.order[self.is_audited[self.order]]
        shards = list(order.tensor_split(math.ceil(len(order) / job.settings.shard_size)))
        evidence = Evidence(job, self.x, self.y, shards, self.notes)
        with deadline.suspended():
            self._connect(job)
        origin, store = identity.provenance(job, self.x, self.y), ResultStore(None)
        if folder is not None:
            name, count = job.threat_name, len(self.x)
            store = identity.open_store(folder, name, origin, count, self.overwrite)
        try:
            self._probe(evidence)
            self._run_shards(evidence, store)
        except deadline.OutOfTime:
            evidence.stopped_by = "the time budget"
        except KeyboardInterrupt:
            evidence.stopped_by = CTRL_C
        except OutOfQueries:
            evidence.stopped_by = "the cap on queries"
        except Unavailable as failure:
            evidence.stopped_by = f"the model's failures ({failure})"
        return aggregate(evidence, origin, self.files, job.target.queries)

    def _connect(self, job: Job) -> None:
        """Learn how the model is called, and whether it is random."""
        labels, classes = self.y[self.order[: len(job.pool)]], int(self.y.max()) + 1
        try:
            job.target.connect(job.pool, labels, classes, job.settings.batch_size)
            with all_seeded("randomness"):
                is_random = sanity.is_random(job.target, _probe_points(job))
        except OutOfQueries:
            raise Error("the cap on queries is too low even to try the model: raise it") from None
        except Unavailable as failure:
            raise Error(f"the model keeps failing: {failure}") from None
        job.draws = job.settings.draws if is_random else 1
        if job.settings.target is not None:
            job.target.make_room_for(int(torch.tensor(job.settings.target).max()))

    def _probe(self, evidence: Evidence) -> None:
        job, target = evidence.job, evidence.job.target
        if not job.has_radius:
            with all_seeded("scale"):
                job.threat = typical_threat(job)
        if self.progress and (left := deadline.seconds_left()) > 0:
            with deadline.suspended():
                print(announcement(estimate_seconds(job, evidence.shards), left), file=sys.stderr)
        with all_seeded("sanity"):
            points, labels = _probe_points(job), self.y[self.order[: len(job.pool)]]
            evidence.dependence = sanity.find_dependence(target, points, job.draws)
            evidence.cause = near_chance.find_cause(target, job.pool, labels.to(job.device))
        evidence.queries = target.queries

    def _run_shards(self, evidence: Evidence, store: ResultStore) -> None:
        job = evidence.job
        shards = {f"{number:06d}": index for number, index in enumerate(evidence.shards)}
        for name, index in shards.items():
            if result := store.get(name):
                is_same = identity.behaves_the_same(job, result, self.x[index])
                folder = store.folder and store.folder.parent
                identity.refuse_if(not is_same, folder, "an audit with another model")
        each = (job.target.limit - evidence.queries) / int(self.is_audited.sum())
        tasks = {
            name: partial(
                audit_shard,
                number=int(name),
                images=Shard(self.x, self.goals, index),
                cap=each * len(index),
            )
            for name, index in shards.items()
        }
        if self.device and not self.where.is_here:
            job = replace(job, wanted_device=self.device)
        with Runner(job, store, self.where, self.progress) as runner:
            for name, result in runner.run("audit", tasks):
                evidence.add(int(name), result)


def _probe_points(job: Job) -> Tensor:
    return sanity.probe_points(job.pool[: 2 if job.is_large else 4])
