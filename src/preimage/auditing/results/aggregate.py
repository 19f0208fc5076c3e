"""From the evidence of an audit to its report."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from preimage.auditing.checks.check import Check
from preimage.auditing.gradients.findings import Finding
from preimage.auditing.results import controls
from preimage.auditing.results.evidence import Evidence, mean
from preimage.auditing.results.report import Outcome, Report
from preimage.auditing.results.statistics import wilson
from preimage.auditing.results.storage import picture_name
from preimage.auditing.results.verdict import is_masked, verdict
from preimage.auditing.shard import CURVE_SHARES
from preimage.auditing.stages import stages_for
from preimage.targets.target import Access

_CURVE_STEPS = 100
_UNEXPLAINED = Finding(
    "misleading",
    "",
    "a flat or rugged surface, with no single operation at fault,",
    "rescaled scores, softened gradients, restarts and query attacks",
)
_MISLED = Finding("deceptive", "", "its way of scoring", "a substitute, and a search by labels")
_DETECTED = Finding("detected", "", "its detector", "high confidence, and PGD on the detector too")


def aggregate(
    evidence: Evidence, origin: dict[str, Any], files: Sequence[str] | None, asked: int
) -> Report:
    """`asked` counts this process's queries, which include those of an unfinished shard."""
    job, target, count = evidence.job, evidence.job.target, len(evidence.finished)
    diagnosis: dict[str, Any] = next(iter(evidence.values("diagnosis")), {})
    checks = [Check(**check) for shard in evidence.values("checks") for check in shard]
    findings = [Finding(**finding) for finding in diagnosis.get("findings", [])]
    plain, robust = evidence.mean("plain"), evidence.mean("robust")
    gap, misled = plain - evidence.mean("tested"), controls.is_misled(evidence)
    clean = evidence.column("clean")
    if job.settings.target is not None:
        clean = evidence.column("labels") == evidence.y[evidence.finished]
    has_cause = misled or bool(findings) or any(check.fired for check in checks)
    masked = diagnosis.get("has_no_gradient", False) or is_masked(gap, count, has_cause)
    masked = masked and target.offers == Access.GRADIENTS
    if misled and target.offers == Access.GRADIENTS:
        findings.append(_MISLED)
    if masked and not findings:
        findings = [_DETECTED if target.has_detector else _UNEXPLAINED]
    self_test = controls.self_test(evidence)
    doubts = [controls.consistency(evidence), self_test, controls.sufficiency(evidence)]
    doubt = next((check for check in doubts if check.fired), None)
    outcomes, has_proofs = _outcomes(evidence, files), job.settings.certificates
    machines = {name: sorted(set(evidence.values(name))) for name in ("device", "threads")}
    queries = evidence.queries + diagnosis.get("queries", 0) + sum(evidence.values("queries"))
    report = Report(
        verdict="",
        status="partial" if evidence.stopped_by else "inconclusive" if doubt else "complete",
        stopped_by=evidence.stopped_by,
        threat=job.threat_name,
        images=sum(map(len, evidence.shards)),
        finished=count,
        clean_accuracy=mean(clean),
        plain_accuracy=plain if job.has_radius else None,
        robust_accuracy=robust,
        robust_interval=list(wilson(robust, count)),
        certified_accuracy=evidence.mean("proved") if has_proofs and job.has_radius else None,
        masked=masked,
        false_alarms=mean(1 - evidence.column("accepted")) if target.has_detector else None,
        draws=job.draws,
        findings=findings,
        checks=checks,
        self_test=self_test,
        notes=evidence.notes + _notes(evidence, outcomes),
        attacks=_tally(evidence),
        curve=_curve(evidence, robust) if count else None,
        classes=target.names if len(target.names) == target.classes else None,
        provenance=origin | machines,
        outcomes=outcomes,
        originals=evidence.x,
        adversarials=evidence.adversarials,
        eight_bit=evidence.levels,
        name=target.name,
        access=Access(0 if misled else diagnosis.get("access", target.offers)).name.lower(),
        queries=max(queries, asked) if evidence.stopped_by else queries,
        controls=[controls.race(evidence), controls.label_control(evidence), *doubts[::2]],
        confidence=getattr(target.module, "confidence", None) if has_proofs else None,
        target=job.settings.target,
    )
    return replace(report, verdict=verdict(report, target.classes, doubt, evidence.cause))


def _notes(evidence: Evidence, outcomes: list[Outcome]) -> list[str]:
    notes = []
    if (draws := evidence.job.draws) > 1:
        notes.append(
            f"The model is random. Each figure is an expected accuracy over {draws} "
            "fresh draws. Square was left out, since one lucky draw would stop it."
        )
    if fragile := sum(outcome.outcome == "broken" and not outcome.png for outcome in outcomes):
        notes.append(
            f"{fragile} of the adversarial images have no 8-bit PNG form that is inside the threat "
            "and still fools the model. They are only in images.safetensors."
        )
    return notes


def _tally(evidence: Evidence) -> list[dict[str, Any]]:
    """What each stage broke and cost, in their order."""
    rows = []
    for name in ("least distance", *(stage.name for stage in stages_for(evidence.job.threat))):
        if parts := [tally[name] for tally in evidence.values("tally") if name in tally]:
            runs, broke, queries = map(sum, zip(*parts, strict=True))
            rows.append({"name": name, "runs": runs, "broke": broke, "queries": queries})
    return rows


def _curve(evidence: Evidence, robust: float) -> dict[str, Any]:
    """Accuracy against the radius, from each image's least distance."""
    job, distances = evidence.job, evidence.column("distances")
    radii = [share * job.threat.radius for share in CURVE_SHARES]
    if not job.has_radius:
        widest = float(distances.nan_to_num(posinf=0).max())
        radii = [widest * step / _CURVE_STEPS for step in range(_CURVE_STEPS + 1)]
    start = mean(evidence.column("clean") * evidence.column("accepted"))
    # A random model's accuracy is a mean over draws, which a distance only approximates.
    between = [min(start, max(robust, mean(distances > radius))) for radius in radii[1:-1]]
    proved_radii = evidence.column("proved_radii")
    proved = [mean((proved_radii >= radius) & (proved_radii > 0)) for radius in radii]
    return {
        "images": len(distances),
        "radius": job.threat.radius if job.has_radius else None,
        "radii": radii,
        "plain": None,
        "adaptive": [start, *between, robust],
        "proved": proved if job.settings.certificates else None,
    }


def _outcomes(evidence: Evidence, files: Sequence[str] | None) -> list[Outcome]:
    audited = {index for shard in evidence.shards for index in shard.tolist()}
    outcomes = [
        Outcome(
            i,
            label,
            "unfinished" if i in audited else "excluded",
            file=None if files is None else str(files[i]),
        )
        for i, label in enumerate(evidence.y.tolist())
    ]
    for number, result in evidence.results.items():
        shard = evidence.shards[number]
        columns = {name: column.tolist() for name, column in result.tensors.items()}
        threat, sizes = evidence.job.threat, result.tensors["distances"]
        if not threat.is_spatial:
            sizes = threat.size(evidence.adversarials[shard].double() - evidence.x[shard])
        for place, index in enumerate(shard.tolist()):
            row = {name: column[place] for name, column in columns.items()}
            kinds = {
                "wrong": row["clean"] < 0.5,
                "rejected": not row["accepted"],
                "broken": row["robust"] < 0.5,
                "proved": row["proved"],
            }
            kind = next((name for name, applies in kinds.items() if applies), "survived")
            outcomes[index] = replace(
                outcomes[index],
                outcome=kind,
                accuracy=row["robust"],
                attack=result.values["attacks"][place],
                distance={"wrong": 0.0, "rejected": 0.0, "broken": float(sizes[place])}.get(kind),
                prediction=row["predictions"],
                png=picture_name(index) if row["has_png"] and kind == "broken" else None,
                least_distance=row["distances"] if math.isfinite(row["distances"]) else None,
                proved_distance=row["proved_radii"] or None,
            )
    return outcomes
