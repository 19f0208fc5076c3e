"""Whether plain attacks misled, and the sentence that says so."""

from preimage.auditing.checks import Check
from preimage.auditing.diagnosis import Diagnosis
from preimage.auditing.findings import Finding
from preimage.auditing.preflight import is_near_chance
from preimage.auditing.statistics import is_clearly_above

# A stronger attack takes a few points from any model. Only more than that is an accusation.
_GAP_WITH_A_CAUSE = 0.02
_GAP_WITHOUT = 0.10


def is_masked(
    plain: float, robust: float, images: int, diagnosis: Diagnosis, checks: list[Check]
) -> bool:
    has_cause = bool(diagnosis.findings) or any(check.fired for check in checks)
    margin = _GAP_WITH_A_CAUSE if has_cause else _GAP_WITHOUT
    return diagnosis.has_no_gradient or is_clearly_above(plain - robust, images, margin)


def verdict(
    *,
    status: str,
    threat: str,
    images: int,
    classes: int,
    clean: float,
    plain: float,
    robust: float,
    certified: float | None,
    masked: bool,
    findings: list[Finding],
) -> str:
    scope = f"{images:,} image{'s' * (images != 1)} at {threat}"
    if certified is None:
        figure = f"at most {robust:.1%} of {scope} stay correct under attack (clean: {clean:.1%})"
    else:
        figure = (
            f"between {certified:.1%} (proved) and {robust:.1%} (attacked) of {scope} "
            f"stay correct (clean: {clean:.1%})"
        )
    if is_near_chance(clean, classes):
        return (
            f"Clean accuracy is near chance, so check the pixel scale, the channel order and the "
            f"label order before you trust that {figure}."
        )
    if status == "inconclusive":
        return (
            f"Inconclusive: the attacks failed their own test on this model, so although {figure}, "
            "the truth may be far lower."
        )
    if masked:
        cause = f", because {findings[0].summary}" if findings else ""
        return f"This model hides its gradients{cause}: plain PGD leaves {plain:.1%}, but {figure}."
    return f"No sign that plain attacks mislead: {figure}."
