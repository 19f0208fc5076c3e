"""What every shard of an audit shares, and the tasks that a worker runs with it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from preimage.attacks.approximations import Surrogate
from preimage.auditing.checks.radius_sweep import sweep
from preimage.auditing.checks.sanity import is_random
from preimage.auditing.checks.self_test import self_test
from preimage.auditing.checks.signs import run_checks
from preimage.auditing.effort import EFFORTS, Effort
from preimage.auditing.gradients.diagnosis import Diagnosis, diagnose
from preimage.auditing.shard import Job, audit_shard
from preimage.runtime.kernels import parse_device
from preimage.shards.result_store import Result
from preimage.targets.model_state import all_seeded, input_like
from preimage.threats import Threat


@dataclass(frozen=True)
class Settings:
    """Everything but the model, the data and the threat that an image's outcome depends on."""

    seed: int
    effort: str
    draws: int
    batch_size: int
    shard_size: int
    certificates: bool
    surrogates: list[str]


@dataclass
class Auditor:
    model: nn.Module
    """In eval mode, with frozen weights."""
    threat: Threat
    settings: Settings
    surrogates: Mapping[str, Surrogate | str]
    pool: tuple[Tensor, Tensor]
    """A fair sample of the images, with their labels."""
    move_to: str | torch.device | None
    """The device that a worker puts its copy of the model on."""

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.settings.effort]

    @cached_property
    def _like(self) -> Tensor:
        device = None if self.move_to is None else parse_device(self.move_to)
        return input_like(self.model.to(device) if device else self.model, self.pool[0], device)

    def _placed(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return x.to(self._like), y.to(self._like.device)

    @cached_property
    def _prepared(self) -> tuple[Job, Diagnosis]:
        """Each process works these out for itself. The seed makes them the same everywhere."""
        settings, (x, y) = self.settings, self._placed(*self.pool)
        with all_seeded(settings.seed, "diagnosis"):
            draws = settings.draws if is_random(self.model, x[: settings.batch_size][:16]) else 1
            diagnosis = diagnose(
                self.model,
                x,
                y,
                self.threat,
                is_random=draws > 1,
                surrogates=self.surrogates,
                effort=self.effort,
                batch_size=settings.batch_size,
            )
        prover: Any = self.model if settings.certificates else None
        job = Job(self.model, self.threat, self.effort, draws, settings.batch_size, prover)
        return job, diagnosis

    def shard(self, number: int, x: Tensor, y: Tensor, index: Tensor) -> Result:
        """Attack the images numbered `index`. Shard 0 is also the sample for checks and curve."""
        (job, diagnosis), (x, y) = self._prepared, self._placed(x, y)
        values = {
            "draws": job.draws,
            "device": str(x.device),
            "threads": torch.get_num_threads(),
            "findings": [asdict(finding) for finding in dict.fromkeys(diagnosis.findings)],
            "has_no_gradient": diagnosis.has_no_gradient,
        }
        surveyed, curves = None, dict[str, Tensor]()
        with all_seeded(self.settings.seed, "shard", number):
            if not number:
                surveyed = job.referee(x, y)
                values["checks"] = [asdict(check) for check in run_checks(surveyed, self.effort)]
                values["radii"], curves = sweep(
                    surveyed, diagnosis.views[0], job.effort, job.prover
                )
            result = audit_shard(job, diagnosis, x, y, index, self.pool[0].to(x), surveyed)
        return Result(values | result.values, curves | result.tensors)

    def test_itself(self, x: Tensor) -> Result:
        """On images `x` that the audit is about to call robust."""
        view, size = self._prepared[1].views[0], self.settings.batch_size
        with all_seeded(self.settings.seed, "self-test"):
            return Result(asdict(self_test(view, x.to(self._like), self.threat, self.effort, size)))
