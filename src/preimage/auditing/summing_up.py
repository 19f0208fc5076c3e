"""From the evidence of an audit to its report."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

import preimage
from preimage.attacks.libraries import square_fits
from preimage.auditing.checks import Check
from preimage.auditing.diagnosis import Diagnosis
from preimage.auditing.findings import Finding
from preimage.auditing.preflight import Facts
from preimage.auditing.report import Outcome, Report
from preimage.auditing.shard import Job, ShardResult
from preimage.auditing.statistics import wilson
from preimage.auditing.survey import Sweep
from preimage.auditing.verdict import is_masked, verdict
from preimage.data.dataset import digest
from preimage.protocols import Rejects


@dataclass(frozen=True)
class Evidence:
    job: Job
    facts: Facts
    diagnosis: Diagnosis
    checks: list[Check]
    self_test: Check
    sweep: Sweep
    order: Tensor
    """The images of `shards`, one shard after another. The sweep used the first of them."""
    shards: list[ShardResult]
    notes: list[str]


def provenance(
    model: nn.Module, x: Tensor, y: Tensor, device: torch.device, settings: dict[str, Any]
) -> dict[str, Any]:
    """What someone needs to repeat the audit, and to know that it is the same one."""
    libraries = {name: metadata.version(name) for name in ("numpy", "pyautoattack", "foolbox")}
    versions = {"preimage": preimage.__version__, "torch": str(torch.__version__), **libraries}
    weights = [value for value in model.state_dict().values() if isinstance(value, Tensor)]
    return {
        "versions": {**versions, "python": platform.python_version()},
        "settings": settings,
        "device": str(device),
        "threads": torch.get_num_threads(),
        "model": type(model).__name__,
        "model_sha256": digest(*weights),
        "data_sha256": digest(x, y),
    }


def sum_up(evidence: Evidence, x: Tensor, y: Tensor, names: Any, origin: dict[str, Any]) -> Report:
    job, count, back = evidence.job, len(x), evidence.order.argsort()
    shuffled = {
        name: torch.cat([s.columns[name] for s in evidence.shards])
        for name in evidence.shards[0].columns
    }
    columns = {name: column[back] for name, column in shuffled.items()}
    clean, plain, robust = (_mean(columns[name]) for name in ("clean", "plain", "robust"))
    certified = _mean(columns["proved"]) if job.prover else None
    masked = is_masked(plain, robust, count, evidence.diagnosis, evidence.checks)
    status = "inconclusive" if evidence.self_test.fired else "complete"
    attacks = [name for shard in evidence.shards for name in shard.attacks]
    findings = _findings(evidence, masked)
    adversarials = columns["adversarials"].to(x.dtype)
    has_names = isinstance(names, Sequence) and len(names) == evidence.facts.classes
    return Report(
        verdict=verdict(
            status=status,
            threat=str(job.threat),
            images=count,
            classes=evidence.facts.classes,
            clean=clean,
            plain=plain,
            robust=robust,
            certified=certified,
            masked=masked,
            findings=findings,
        ),
        status=status,
        threat=str(job.threat),
        images=count,
        clean_accuracy=clean,
        plain_accuracy=plain,
        robust_accuracy=robust,
        robust_interval=list(wilson(robust, count)),
        certified_accuracy=certified,
        masked=masked,
        false_alarms=_mean(columns["rejected"]) if isinstance(job.model, Rejects) else None,
        findings=findings,
        checks=evidence.checks,
        self_test=evidence.self_test,
        notes=evidence.notes + _notes(evidence, x, columns),
        attacks=_tally(evidence.shards),
        curve=_curve(evidence.sweep, job.threat.radius, shuffled),
        classes=[str(name) for name in names] if has_names else None,
        provenance=origin,
        outcomes=_outcomes(
            columns, y, [attacks[i] for i in back], job.threat.size(adversarials - x)
        ),
        originals=x,
        adversarials=adversarials,
        eight_bit=columns["levels"],
    )


def _mean(values: Tensor) -> float:
    return float(values.double().sum()) / len(values)


def _findings(evidence: Evidence, masked: bool) -> list[Finding]:
    findings = evidence.diagnosis.findings
    if masked and not findings:
        remedy = "rescaled scores, softened gradients, restarts and query attacks"
        return [
            Finding(
                "misleading",
                "",
                "flat or rugged stretches, with no single operation at fault,",
                remedy,
            )
        ]
    return findings


def _notes(evidence: Evidence, x: Tensor, columns: dict[str, Tensor]) -> list[str]:
    notes = []
    if evidence.facts.is_random:
        notes.append(
            f"The model is random. Each figure is an expected accuracy over {evidence.job.draws} "
            "fresh draws. Square, APGD and FAB were left out, since one lucky draw would stop them."
        )
    elif not square_fits(x, evidence.job.threat):
        notes.append("Square was left out: in L2 it needs square images of 10×10 or more.")
    is_broken = (columns["robust"] < 0.5) & (columns["clean"] >= 0.5)
    if fragile := int((is_broken & ~columns["has_png"]).sum()):
        notes.append(
            f"{fragile} of the adversarial images have no 8-bit PNG form that is inside the threat "
            "and still fools the model. They are only in images.safetensors."
        )
    return notes


def _tally(shards: list[ShardResult]) -> list[dict[str, Any]]:
    totals: dict[str, dict[str, Any]] = {}
    for shard in shards:
        for name, (tried, broke) in shard.tally.items():
            total = totals.setdefault(name, {"name": name, "runs": 0, "broke": 0})
            total["runs"] += tried
            total["broke"] += broke
    return list(totals.values())


def _curve(sweep: Sweep, radius: float, columns: dict[str, Tensor]) -> dict[str, Any]:
    """At the threat's own radius, the sample takes the full audit's outcomes."""
    count = len(sweep.plain[0])
    adaptive = [
        torch.minimum(row, plain)
        .cpu()
        .minimum(columns["robust" if size >= radius else "clean"][:count])
        for size, row, plain in zip(sweep.radii, sweep.adaptive, sweep.plain, strict=True)
    ]
    lines = {"plain": sweep.plain, "adaptive": adaptive, "proved": sweep.proved}
    means = {name: None if rows is None else list(map(_mean, rows)) for name, rows in lines.items()}
    return {"images": count, "radius": radius, "radii": sweep.radii, **means}


def _outcomes(
    columns: dict[str, Tensor], y: Tensor, attacks: list[str | None], distances: Tensor
) -> list[Outcome]:
    names = ("clean", "robust", "proved", "predictions", "has_png")
    rows = zip(
        y.tolist(),
        attacks,
        distances.tolist(),
        *(columns[name].tolist() for name in names),
        strict=True,
    )
    outcomes = []
    for index, (label, attack, distance, clean, robust, proved, prediction, has_png) in enumerate(
        rows
    ):
        kind = (
            "wrong"
            if clean < 0.5
            else "broken"
            if robust < 0.5
            else "proved"
            if proved
            else "survived"
        )
        png = f"adversarials/{index:05d}.png" if has_png and kind == "broken" else None
        gap = {"wrong": 0.0, "broken": distance}.get(kind)
        outcomes.append(Outcome(index, label, kind, robust, attack, gap, prediction, png))
    return outcomes
