"""One report for several threats, in which an image must survive them all."""

from dataclasses import replace

import torch

from preimage.auditing.results.report import Outcome, Report
from preimage.auditing.results.statistics import wilson
from preimage.auditing.results.verdict import union_verdict

_WORST_FIRST = ("excluded", "unfinished", "wrong", "rejected", "broken", "survived", "proved")


def union(reports: list[Report]) -> Report:
    """From the reports of one model on the same images."""
    first, adversarials = reports[0], reports[0].adversarials.clone()
    outcomes, eight_bit = [], torch.zeros_like(first.eight_bit)
    for index in range(len(first.outcomes)):
        worst = min(reports, key=lambda report: _severity(report.outcomes[index]))
        outcome = replace(worst.outcomes[index], least_distance=None, proved_distance=None)
        outcomes.append(replace(outcome, threat=worst.threat) if outcome.attack else outcome)
        adversarials[index], eight_bit[index] = worst.adversarials[index], worst.eight_bit[index]
    done = [outcome for outcome in outcomes if outcome.accuracy is not None]
    robust = sum(outcome.accuracy or 0 for outcome in done) / max(len(done), 1)
    proved = sum(outcome.outcome == "proved" for outcome in done) / max(len(done), 1)
    has_proofs = all(report.certified_accuracy is not None for report in reports)
    weakest = min(reports, key=_trust)
    fewest = min(reports, key=lambda report: report.finished)
    report = replace(
        weakest,
        threat=", ".join(report.threat for report in reports),
        finished=len(done),
        stopped_by=next((r.stopped_by for r in reversed(reports) if r.stopped_by), None),
        clean_accuracy=fewest.clean_accuracy,
        false_alarms=fewest.false_alarms,
        plain_accuracy=None,
        robust_accuracy=robust,
        robust_interval=list(wilson(robust, len(done))),
        certified_accuracy=proved if has_proofs else None,
        masked=any(report.masked for report in reports),
        findings=list(dict.fromkeys(f for report in reports for f in report.findings)),
        checks=[
            replace(check, evidence=f"At {report.threat}: {check.evidence}")
            for report in reports
            for check in report.checks
            if check.fired
        ],
        notes=list(dict.fromkeys(note for report in reports for note in report.notes)),
        attacks=[
            attack | {"name": f"{attack['name']} ({report.threat})"}
            for report in reports
            for attack in report.attacks
        ],
        curve=None,
        outcomes=outcomes,
        adversarials=adversarials,
        eight_bit=eight_bit,
        queries=sum(report.queries or 0 for report in reports),
        parts=reports,
    )
    return replace(report, verdict=union_verdict(report, weakest))


def _trust(report: Report) -> tuple[int, bool, float]:
    status = ("partial", "inconclusive", "complete").index(report.status)
    return status, not report.masked, report.robust_accuracy


def _severity(outcome: Outcome) -> tuple[int, float, bool]:
    return _WORST_FIRST.index(outcome.outcome), outcome.accuracy or 0, not outcome.png
