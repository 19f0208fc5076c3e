"""The result of an audit."""

import json
import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from preimage.auditing.checks.check import Check
from preimage.auditing.gradients.findings import Finding
from preimage.errors import require
from preimage.runtime.files import PathLike
from preimage.threats import Threat

FORMAT_VERSION = 2
TENSORS = ("originals", "adversarials", "eight_bit")
# A report keeps the version that it was made in, and shows only what that version knew.
_SINCE_VERSION_2 = "name access queries controls confidence target parts".split()
_IN_OUTCOMES_SINCE_2 = "file least_distance proved_distance threat".split()


@dataclass(frozen=True)
class Outcome:
    """What became of one image."""

    index: int
    label: int
    outcome: str
    """`wrong` or `rejected` before any attack, `broken`, `survived`, `proved`, or `unfinished`.

    With a target, `wrong` means that the model gives that class already, and an image of that
    class is `excluded`.
    """
    accuracy: float | None = None
    """1 or 0; for a random model, the share of fresh draws that were right."""
    attack: str | None = None
    distance: float | None = None
    """From the clean image to the one that fools the model; 0 if the clean one does."""
    prediction: int | None = None
    """On the adversarial image."""
    png: str | None = None
    """An 8-bit file that lies in the threat and still fools the model, if there is one."""
    file: str | None = None
    """The file that the image came from."""
    least_distance: float | None = None
    """The least change that was seen to fool the model, inside the threat or beyond it."""
    proved_distance: float | None = None
    """No change up to this one fools the model."""
    threat: str | None = None
    """Which of several threats the attack used."""


class _ByThreat(dict[str, "Report"]):
    def __missing__(self, threat: str) -> "Report":
        if (name := str(Threat.parse(threat))) in self:
            return self[name]
        raise KeyError(threat)


@dataclass(frozen=True, eq=False)
class Report:
    """What an audit found. `report.json` has the same fields, but for the images."""

    verdict: str
    """The result, in one sentence."""
    status: str
    """`complete`, `partial` or `inconclusive`. Only `complete` passes a gate."""
    stopped_by: str | None
    """What made it partial, such as `the time budget` or `Ctrl-C`."""
    threat: str
    """Such as `l2:1.5`; `l2` for the least change of each image; or several, with commas."""
    images: int
    finished: int
    """The images that got the full audit. They are a fair sample; every accuracy is over them."""
    clean_accuracy: float
    plain_accuracy: float | None
    """Under PGD on the model's own gradient. None for no radius, or several threats."""
    robust_accuracy: float
    """Under every attack: an upper bound on the truth."""
    robust_interval: list[float]
    """Its 95% interval."""
    certified_accuracy: float | None
    """Right and proved: a lower bound on the truth. None where the model has no proof."""
    masked: bool
    """True where plain gradient attacks mislead."""
    false_alarms: float | None
    """The share of clean images that the model's detector rejects."""
    draws: int
    """The runs that judged each image: 1 unless the model is random."""
    findings: list[Finding]
    checks: list[Check]
    self_test: Check
    notes: list[str]
    attacks: list[dict[str, Any]]
    curve: dict[str, Any] | None = field(repr=False)
    classes: list[str] | None = field(repr=False)
    provenance: dict[str, Any] = field(repr=False)
    outcomes: list[Outcome] = field(repr=False)
    originals: Tensor = field(repr=False)
    adversarials: Tensor = field(repr=False)
    """Shaped like the images: the attack that worked, else the clean image."""
    eight_bit: Tensor = field(repr=False)
    """The content of each outcome's `png`."""
    name: str | None = None
    """Of the model, as the user gave it."""
    access: str | None = None
    """What the attacks could rely on: `gradients`, `scores` or `labels`."""
    queries: int | None = None
    """The images that were sent to the model, in all."""
    controls: list[Check] = field(default_factory=list)
    """The audit's checks on itself, besides the self-test."""
    confidence: float | None = None
    """Of each proof behind `certified_accuracy`: 1 for an exact one."""
    target: int | list[int] | None = field(default=None, repr=False)
    """The class that the attacks had to reach, or one for each image."""
    parts: list["Report"] = field(default_factory=list, repr=False)
    """With several threats, the report for each."""
    format_version: int = FORMAT_VERSION

    @property
    def by_threat(self) -> dict[str, "Report"]:
        """The report for each threat."""
        return _ByThreat({report.threat: report for report in self.parts or [self]})

    @property
    def has_radius(self) -> bool:
        return ":" in self.threat

    @property
    def distances(self) -> Tensor:
        """`[N]`: the least change that was found to fool the model on each image.

        It is 0 if the image is already wrong, infinite if none was found, and NaN if the image was
        not audited. Only an audit with no radius works to make it small.
        """
        require(not self.parts, "each threat has distances of its own: see by_threat")

        def least(outcome: Outcome) -> float:
            known = [d for d in (outcome.least_distance, outcome.distance) if d is not None]
            return math.nan if outcome.accuracy is None else min(known, default=math.inf)

        return torch.tensor([least(outcome) for outcome in self.outcomes], dtype=torch.float64)

    def accuracy_at(self, radius: float) -> float:
        """The share of the finished images that no change up to `radius` was found to break.

        Raises:
            Error: The audit had several threats, or a smaller radius, and so cannot say.
        """
        distances = self.distances
        most = Threat.parse(self.threat).radius if self.has_radius else math.inf
        require(0 <= radius <= most, f"this audit says nothing about a radius of {radius}")
        if radius == most:
            return self.robust_accuracy
        return max(self.robust_accuracy, int((distances > radius).sum()) / max(self.finished, 1))

    def passes(self, least_accuracy: float) -> bool:
        """Whether the audit is complete, and at least that share of the images is robust."""
        return self.status == "complete" and self.robust_accuracy >= least_accuracy

    def summary(self) -> dict[str, Any]:
        """The content of `report.json`."""
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in TENSORS}
        content["findings"] = [{**asdict(f), "summary": f.summary} for f in self.findings]
        content["parts"] = [part.summary() for part in self.parts]
        summary: dict[str, Any] = json.loads(json.dumps(content, default=asdict))
        if self.format_version == 1:
            summary = {k: v for k, v in summary.items() if k not in _SINCE_VERSION_2}
            for outcome in summary["outcomes"]:
                for name in _IN_OUTCOMES_SINCE_2:
                    del outcome[name]
        return summary

    def save(self, folder: PathLike) -> None:
        """Write `report.html`, `report.json`, `images.safetensors` and `adversarials/*.png`.

        Args:
            folder: Where to. An earlier report there is replaced.

        Raises:
            Error: A file that no report wrote is in the way, or the folder cannot be written.
        """
        from preimage.auditing.results.storage import save_report

        save_report(self, folder)
