"""The result of an audit."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from torch import Tensor

from preimage.auditing.checks.check import Check
from preimage.auditing.gradients.findings import Finding
from preimage.runtime.files import PathLike

FORMAT_VERSION = 2
TENSORS = ("originals", "adversarials", "eight_bit")
# A report keeps the version that it was made in, and shows only what that version knew.
_SINCE_VERSION_2 = ("name", "access", "queries", "controls", "confidence", "file", "least_distance")


@dataclass(frozen=True)
class Outcome:
    """What became of one image."""

    index: int
    label: int
    outcome: str
    """`wrong` or `rejected` before any attack, `broken`, `survived`, `proved`, or `unfinished`."""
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


@dataclass(frozen=True, eq=False)
class Report:
    verdict: str
    status: str
    """`complete`, `partial` or `inconclusive`. Only `complete` passes a gate."""
    stopped_by: str | None
    """What made it partial, such as `the time budget` or `Ctrl-C`."""
    threat: str
    images: int
    finished: int
    """The images that got the full audit. They are a fair sample; every accuracy is over them."""
    clean_accuracy: float
    plain_accuracy: float
    """Under PGD on the model's own gradient."""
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
    format_version: int = FORMAT_VERSION

    def passes(self, least_accuracy: float) -> bool:
        """Whether the audit is complete, and at least that share of the images is robust."""
        return self.status == "complete" and self.robust_accuracy >= least_accuracy

    def summary(self) -> dict[str, Any]:
        """The content of `report.json`."""
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in TENSORS}
        content["findings"] = [{**asdict(f), "summary": f.summary} for f in self.findings]
        summary: dict[str, Any] = json.loads(json.dumps(content, default=asdict))
        for part in (summary, *summary["outcomes"]) if self.format_version == 1 else ():
            for name in _SINCE_VERSION_2:
                part.pop(name, None)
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
