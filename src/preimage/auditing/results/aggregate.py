"""From the evidence of an audit to its report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from preimage.attacks.libraries import square_fits
from preimage.auditing.auditor import Settings
from preimage.auditing.checks.self_test import NOT_REACHED
from preimage.auditing.checks.signs import Check
from preimage.auditing.gradients.findings import Finding
from preimage.auditing.results.report import Outcome, Report
from preimage.auditing.results.statistics import wilson
from preimage.auditing.results.verdict import Figures, is_masked, verdict
from preimage.shards.result_store import Result
from preimage.threats import Threat

_UNEXPLAINED = Finding(
    "misleading",
    "",
    "a flat or rugged surface, with no single operation at fault,",
    "rescaled scores, softened gradients, restarts and query attacks",
)
_DETECTED = Finding("detected", "", "its detector", "high confidence, and PGD on the detector too")


@dataclass
class Evidence:
    """What an audit has found so far."""

    threat: Threat
    settings: Settings
    classes: int
    shards: list[Tensor]
    """The images of each."""
    notes: list[str]
    results: dict[int, Result] = field(default_factory=dict)
    """Of the finished shards, by number."""
    self_test: Check = NOT_REACHED
    stopped_by: str | None = None

    @property
    def in_order(self) -> list[Result]:
        return [self.results[number] for number in sorted(self.results)]

    @property
    def finished(self) -> Tensor:
        """The images that got the full audit, in the order of `column`."""
        return torch.cat([self.shards[0][:0], *(self.shards[n] for n in sorted(self.results))])

    def column(self, name: str) -> Tensor:
        return torch.cat([result.tensors[name] for result in self.in_order])

    def mean(self, name: str) -> float:
        return _mean(self.column(name)) if self.results else 0.0

    def value(self, name: str, otherwise: Any) -> Any:
        """What the first finished shard says about the model."""
        return self.in_order[0].values.get(name, otherwise) if self.results else otherwise


def aggregate(
    evidence: Evidence, x: Tensor, y: Tensor, names: Any, origin: dict[str, Any]
) -> Report:
    finished = evidence.finished
    adversarials, levels = x.clone(), torch.zeros_like(x, dtype=torch.uint8)
    for number, result in evidence.results.items():
        adversarials[evidence.shards[number]] = result.tensors["adversarials"].to(x)
        levels[evidence.shards[number]] = result.tensors["levels"]
    figures = Figures(
        threat=str(evidence.threat),
        images=len(x),
        finished=len(finished),
        classes=evidence.classes,
        clean=evidence.mean("clean"),
        plain=evidence.mean("plain"),
        robust=evidence.mean("robust"),
        certified=evidence.mean("proved") if evidence.settings.certificates else None,
    )
    checks = [Check(**check) for check in evidence.value("checks", [])]
    findings = [Finding(**finding) for finding in evidence.value("findings", [])]
    masked = is_masked(figures, findings, checks, evidence.value("has_no_gradient", False))
    has_detector = evidence.value("has_detector", False)
    if masked and not findings:
        findings = [_DETECTED if has_detector else _UNEXPLAINED]
    status = "inconclusive" if evidence.self_test.fired else "complete"
    outcomes = _outcomes(evidence, y, evidence.threat.size(adversarials - x))
    has_names = isinstance(names, Sequence) and len(names) == evidence.classes
    machines = {
        name: sorted({result.values[name] for result in evidence.in_order})
        for name in ("device", "threads")
    }
    return Report(
        verdict=verdict(figures, evidence.stopped_by, evidence.self_test.fired, masked, findings),
        status="partial" if evidence.stopped_by else status,
        stopped_by=evidence.stopped_by,
        threat=figures.threat,
        images=len(x),
        finished=len(finished),
        clean_accuracy=figures.clean,
        plain_accuracy=figures.plain,
        robust_accuracy=figures.robust,
        robust_interval=list(wilson(figures.robust, len(finished))),
        certified_accuracy=figures.certified,
        masked=masked,
        false_alarms=evidence.mean("rejected") if has_detector else None,
        draws=evidence.value("draws", 1),
        findings=findings,
        checks=checks,
        self_test=evidence.self_test,
        notes=evidence.notes + _notes(evidence, x, outcomes),
        attacks=_tally(evidence.in_order),
        curve=_curve(evidence.results.get(0), evidence.threat.radius),
        classes=[str(name) for name in names] if has_names else None,
        provenance=origin | machines,
        outcomes=outcomes,
        originals=x,
        adversarials=adversarials,
        eight_bit=levels,
    )


def _mean(values: Tensor) -> float:
    return float(values.double().sum()) / len(values)


def _notes(evidence: Evidence, x: Tensor, outcomes: list[Outcome]) -> list[str]:
    notes = []
    if (draws := evidence.value("draws", 1)) > 1:
        notes.append(
            f"The model is random. Each figure is an expected accuracy over {draws} "
            "fresh draws. Square, APGD and FAB were left out, since one lucky draw would stop them."
        )
    elif not square_fits(x, evidence.threat):
        notes.append("Square was left out: in L2 it needs square images of 10×10 or more.")
    if fragile := sum(outcome.outcome == "broken" and not outcome.png for outcome in outcomes):
        notes.append(
            f"{fragile} of the adversarial images have no 8-bit PNG form that is inside the threat "
            "and still fools the model. They are only in images.safetensors."
        )
    return notes


def _tally(results: list[Result]) -> list[dict[str, Any]]:
    totals: dict[str, dict[str, Any]] = {}
    for result in results:
        for name, (tried, broke) in result.values["tally"].items():
            total = totals.setdefault(name, {"name": name, "runs": 0, "broke": 0})
            total["runs"] += tried
            total["broke"] += broke
    return list(totals.values())


def _curve(first: Result | None, radius: float) -> dict[str, Any] | None:
    """At the threat's own radius, the sample takes the full audit's outcomes."""
    if first is None:
        return None
    radii, tensors = first.values["radii"], first.tensors
    ceiling = torch.stack([tensors["robust" if size >= radius else "clean"] for size in radii])
    lines = {
        "plain": tensors["plain by radius"],
        "adaptive": tensors["adaptive by radius"]
        .minimum(tensors["plain by radius"])
        .minimum(ceiling),
        "proved": tensors.get("proved by radius"),
    }
    means = {name: None if rows is None else list(map(_mean, rows)) for name, rows in lines.items()}
    return {"images": ceiling.shape[1], "radius": radius, "radii": radii, **means}


def _outcomes(evidence: Evidence, y: Tensor, distances: Tensor) -> list[Outcome]:
    outcomes = [Outcome(index, label, "unfinished") for index, label in enumerate(y.tolist())]
    names = ("clean", "robust", "proved", "predictions", "has_png")
    for number, result in evidence.results.items():
        columns = (result.tensors[name].tolist() for name in names)
        rows = zip(
            evidence.shards[number].tolist(), result.values["attacks"], *columns, strict=True
        )
        for index, attack, clean, robust, proved, prediction, has_png in rows:
            kinds = {"wrong": clean < 0.5, "broken": robust < 0.5, "proved": proved}
            kind = next((name for name, applies in kinds.items() if applies), "survived")
            png = f"adversarials/{index:05d}.png" if has_png and kind == "broken" else None
            gap = {"wrong": 0.0, "broken": float(distances[index])}.get(kind)
            label = outcomes[index].label
            outcomes[index] = Outcome(index, label, kind, robust, attack, gap, prediction, png)
    return outcomes
