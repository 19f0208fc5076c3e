"""The result of an audit, and its files."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from preimage.auditing.checks.signs import Check
from preimage.auditing.gradients.findings import Finding
from preimage.errors import Error, first_line, require
from preimage.reports.pictures import as_png
from preimage.runtime.files import PathLike, writing

FORMAT_VERSION = 1
_TENSORS = ("originals", "adversarials", "eight_bit")


@dataclass(frozen=True)
class Outcome:
    """What became of one image."""

    index: int
    label: int
    outcome: str
    """`wrong` before any attack, `broken`, `survived`, `proved`, or `unfinished`."""
    accuracy: float | None = None
    """1 or 0; for a random model, the share of fresh draws that were right."""
    attack: str | None = None
    distance: float | None = None
    """From the clean image to the one that fools the model; 0 if the clean one does."""
    prediction: int | None = None
    """On the adversarial image."""
    png: str | None = None
    """An 8-bit file that lies in the threat and still fools the model, if there is one."""


@dataclass(frozen=True, eq=False)
class Report:
    verdict: str
    status: str
    """`complete`, `partial` or `inconclusive`. Only `complete` passes a gate."""
    stopped_by: str | None
    """What made it partial: `the time budget` or `Ctrl-C`."""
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

    def passes(self, least_accuracy: float) -> bool:
        return self.status == "complete" and self.robust_accuracy >= least_accuracy

    def summary(self) -> dict[str, Any]:
        """The content of `report.json`."""
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _TENSORS}
        content["findings"] = [{**asdict(f), "summary": f.summary} for f in self.findings]
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, default=asdict)
        summary: dict[str, Any] = json.loads(text)
        return summary

    def save(self, folder: PathLike) -> None:
        """Write `report.html`, `report.json`, `images.safetensors` and `adversarials/*.png`."""
        from preimage.reports.page import audit_page

        folder, summary = Path(folder), self.summary()
        page = audit_page(
            summary, self.originals.float().numpy(), self.adversarials.float().numpy()
        )
        stale = _earlier_pictures(folder) - {outcome.png for outcome in self.outcomes}
        for outcome, levels in zip(self.outcomes, self.eight_bit, strict=True):
            if outcome.png:
                with writing(folder / outcome.png, durable=False) as file:
                    file.write(as_png(levels.numpy() / 255))
        tensors = {name: getattr(self, name).contiguous().clone() for name in _TENSORS}
        for name, content in [
            ("images.safetensors", safetensors.torch.save(tensors)),
            ("report.html", page.encode(errors="backslashreplace")),
            ("report.json", json.dumps(summary, indent=1).encode()),
        ]:
            with writing(folder / name) as file:
                file.write(content)
        _remove_pictures(folder, stale)


def remove_report(folder: Path) -> None:
    """Delete what `Report.save` wrote, and nothing else."""
    _remove_pictures(folder, _earlier_pictures(folder))
    for name in ("images.safetensors", "report.html", "report.json"):
        (folder / name).unlink(missing_ok=True)


def _remove_pictures(folder: Path, names: set[str]) -> None:
    for name in names:
        (folder / "adversarials" / Path(name).name).unlink(missing_ok=True)


def _earlier_pictures(folder: Path) -> set[str]:
    """The pictures of the report that is about to be replaced, which would pass for this one's."""
    try:
        outcomes = json.loads((folder / "report.json").read_bytes())["outcomes"]
        return {outcome["png"] for outcome in outcomes if outcome["png"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def load_report(folder: PathLike) -> Report:
    """Open what `Report.save` wrote."""
    path = Path(folder) / "report.json"
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        require(version == FORMAT_VERSION, f"{path} has format version {version}: upgrade preimage")
        content["findings"] = [
            Finding(**{k: v for k, v in finding.items() if k != "summary"})
            for finding in content["findings"]
        ]
        content["checks"] = [Check(**check) for check in content["checks"]]
        content["self_test"] = Check(**content["self_test"])
        content["outcomes"] = [Outcome(**outcome) for outcome in content["outcomes"]]
        content |= safetensors.torch.load(path.with_name("images.safetensors").read_bytes())
        return Report(**content)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise Error(f"cannot open the report in {folder}: {first_line(error)}") from error
