"""Whether plain attacks misled, and the sentence that says so."""

from dataclasses import dataclass

from preimage.auditing.checks.sanity import is_near_chance
from preimage.auditing.checks.signs import Check
from preimage.auditing.gradients.findings import Finding
from preimage.auditing.results.statistics import is_clearly_above

# A stronger attack takes a few points from any model. Only more than that is an accusation.
_GAP_WITH_A_CAUSE = 0.02
_GAP_WITHOUT = 0.10


@dataclass(frozen=True)
class Figures:
    """The accuracies are over the `finished` images."""

    threat: str
    images: int
    finished: int
    classes: int
    clean: float
    plain: float
    robust: float
    certified: float | None

    def __str__(self) -> str:
        scope = f"{self.finished:,} image{'s' * (self.finished != 1)} at {self.threat}"
        clean = f"(clean: {self.clean:.1%})"
        if self.certified is None:
            return f"at most {self.robust:.1%} of {scope} stay correct under attack {clean}"
        bracket = f"between {self.certified:.1%} (proved) and {self.robust:.1%} (attacked)"
        return f"{bracket} of {scope} stay correct {clean}"


def is_masked(
    figures: Figures, findings: list[Finding], checks: list[Check], has_no_gradient: bool
) -> bool:
    has_cause = bool(findings) or any(check.fired for check in checks)
    margin = _GAP_WITH_A_CAUSE if has_cause else _GAP_WITHOUT
    gap = figures.plain - figures.robust
    return has_no_gradient or is_clearly_above(gap, figures.finished, margin)


def verdict(
    figures: Figures,
    stopped_by: str | None,
    failed_self_test: bool,
    masked: bool,
    findings: list[Finding],
) -> str:
    start = ""
    if stopped_by:
        start = (
            f"Partial: {stopped_by} stopped the audit, and {figures.finished:,} of "
            f"{figures.images:,} images got the full set of attacks. "
        )
    if not figures.finished:
        return start + "Nothing is known about the model's robustness."
    if is_near_chance(figures.clean, figures.classes):
        return start + (
            f"Clean accuracy is near chance, so check the pixel scale, the channel order and the "
            f"label order before you trust that {figures}."
        )
    if failed_self_test:
        return (
            f"Inconclusive: the attacks failed their own test on this model. They show that "
            f"{figures}, but the truth may be far lower."
        )
    if masked:
        return start + (
            f"This model hides its gradients, because {findings[0].summary}: "
            f"plain PGD leaves {figures.plain:.1%}, but {figures}."
        )
    return start + f"No sign that plain attacks mislead: {figures}."
