"""Whether plain attacks misled, and the sentence that says so."""

import math

from preimage.auditing.checks.check import Check
from preimage.auditing.checks.near_chance import is_near_chance
from preimage.auditing.results.report import Report
from preimage.auditing.results.statistics import is_clearly_above

# A stronger attack takes a few points from any model. Only more than that is an accusation.
_GAP_WITH_A_CAUSE = 0.02
_GAP_WITHOUT = 0.10


def is_masked(gap: float, images: int, has_cause: bool) -> bool:
    """For the `gap` between the accuracies under plain PGD and under all attacks."""
    return is_clearly_above(gap, images, _GAP_WITH_A_CAUSE if has_cause else _GAP_WITHOUT)


def _figures(report: Report) -> str:
    images = f"{report.finished:,} image{'s' * (report.finished != 1)}"
    scope = f"{images} at {'all of ' * bool(report.parts)}{report.threat}"
    aim = f"class {report.target}" if isinstance(report.target, int) else "their target classes"
    stay = "stay correct" if report.target is None else f"stay out of {aim}"
    clean, robust = f"(clean: {report.clean_accuracy:.1%})", f"{report.robust_accuracy:.1%}"
    if report.false_alarms:
        clean = f"{clean[:-1]}; rejected though clean: {report.false_alarms:.1%})"
    if not report.has_radius:
        distances = report.distances
        median = float(distances[distances > 0].median())
        if not math.isfinite(median):
            return f"at most {robust} of {images} {stay} under any change {clean}"
        change = "a wrong label" if report.target is None else aim
        return (
            f"the median {report.threat} distance to {change} is at most {median:.3g}, for the "
            f"{int((distances > 0).sum()):,} of {images} that need a change {clean}"
        )
    if report.certified_accuracy is None:
        return f"at most {robust} of {scope} {stay} under attack {clean}"
    bracket = f"between {report.certified_accuracy:.1%} (proved) and {robust} (attacked)"
    return f"{bracket} of {scope} {stay} {clean}"


def verdict(report: Report, classes: int, doubt: Check | None, cause: str | None) -> str:
    """`doubt` is what makes the audit inconclusive, and `cause` why accuracy is near chance."""
    start, figures = "", _figures(report)
    if report.stopped_by:
        start = (
            f"Partial: {report.stopped_by} stopped the audit, and {report.finished:,} of "
            f"{report.images:,} images got the full set of attacks. "
        )
    end = (
        ""
        if report.access == "gradients"
        else f" The audit had only queries to rely on, which gave {report.access}."
    )
    if not report.finished:
        return start + "Nothing is known about the model's robustness."
    if is_near_chance(report.clean_accuracy, classes):
        return start + (
            "Clean accuracy is near chance, so check the pixel scale, the channel order and the "
            f"label order before you trust that {figures}.{f' {cause}' if cause else ''}{end}"
        )
    if doubt:
        return start + (
            f"Inconclusive: {doubt.name}. The attacks show that {figures}, but the truth may be "
            f"far lower.{end}"
        )
    if report.masked:
        plain = report.plain_accuracy
        return start + (
            f"This model hides its gradients, because {report.findings[0].summary}: "
            f"{'' if plain is None else f'plain PGD leaves {plain:.1%}, but '}{figures}.{end}"
        )
    if end:
        return f"{start}{figures[0].upper()}{figures[1:]}.{end}"
    return f"{start}No sign that plain attacks mislead: {figures}."


def union_verdict(report: Report, weakest: Report) -> str:
    """For several threats, with the verdict of the one that matters most."""
    start = "" if report.status == "complete" else f"{report.status.capitalize()}. "
    figures = _figures(report) if report.finished else "no image got the audit of every threat"
    return f"{start}{figures[0].upper()}{figures[1:]}. For {weakest.threat}: {weakest.verdict}"
