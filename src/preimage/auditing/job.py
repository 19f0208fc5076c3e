"""What every shard of an audit shares."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from preimage.attacks.approximations import Surrogate
from preimage.attacks.referee import Referee
from preimage.auditing.effort import EFFORTS, Effort
from preimage.auditing.gradients.diagnosis import Diagnosis, diagnose
from preimage.runtime.kernels import parse_device
from preimage.targets.model_state import all_seeded
from preimage.targets.target import Target
from preimage.threats import Threat

_LARGE_VALUES = 50_000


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
    queries: int | None
    normalisation: list[list[float]] | None
    target: int | list[int] | None


@dataclass
class Job:
    target: Target
    """In eval mode, with frozen weights."""
    threat: Threat
    has_radius: bool
    """If not, the radius of `threat` is only the scale at which the gradients are diagnosed."""
    settings: Settings
    surrogates: Mapping[str, Surrogate | str]
    sample: tuple[Tensor, Tensor]
    """A fair sample of the images, with their labels or targets: see `targets.criterion`."""
    wanted_device: str | torch.device
    """Each process puts its copy of the model there."""
    draws: int = 1
    """The runs that judge an image: 1 unless the model is random."""

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.settings.effort]

    @property
    def is_large(self) -> bool:
        """Whether a pass is likely to be so slow that the audit's fixed costs matter."""
        return self.sample[0][0].numel() > _LARGE_VALUES

    @property
    def threat_name(self) -> str:
        return str(self.threat) if self.has_radius else self.threat.norm

    @property
    def queries(self) -> int:
        """Those asked so far, but for the diagnosis, which falls to whichever shard is first."""
        return self.target.queries - (self.diagnosis.queries if "diagnosis" in vars(self) else 0)

    def at(self, threat: Threat) -> "Job":
        """The same job for another radius, with this one's diagnosis."""
        job = replace(self, threat=threat)
        job.diagnosis = self.diagnosis
        return job

    @cached_property
    def device(self) -> torch.device:
        device = parse_device(self.wanted_device)
        if self.target.device not in (None, device):
            self.target.module.to(device)
        return device

    @cached_property
    def pool(self) -> Tensor:
        """Other images of the same kind, for attacks that need examples."""
        return self.sample[0].to(self.device, torch.float32)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """Made when first needed. The seed makes it the same in every process."""
        size, y = min(self.settings.batch_size, 32), self.sample[1].to(self.device)
        with all_seeded(self.settings.seed, "diagnosis"):
            return diagnose(
                self.target,
                self.pool,
                y[:size],
                self.threat,
                draws=self.effort.eot_draws if self.draws > 1 else 1,
                surrogates=self.surrogates,
                examples=self.effort.examples,
            )

    def referee(self, x: Tensor, y: Tensor, draws: int | None = None) -> Referee:
        x, y, size = x.to(self.device), y.to(self.device), self.settings.batch_size
        return Referee(self.target, x, y, self.threat, draws=draws or self.draws, batch_size=size)
