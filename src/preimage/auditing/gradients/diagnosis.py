"""From an unmodified model to the views that attack it best, and the reasons why."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from preimage.attacks.approximations import Surrogate, bpda
from preimage.attacks.gradient import climb, pgd
from preimage.attacks.losses import cross_entropy, margin
from preimage.auditing.effort import Effort
from preimage.auditing.gradients.fidelity import Probe
from preimage.auditing.gradients.findings import Finding, blame
from preimage.auditing.gradients.repair import Repairer, is_probability
from preimage.auditing.gradients.tracer import Repairs
from preimage.auditing.gradients.views import View
from preimage.protocols import HasSurrogate
from preimage.targets.calls import Model, scores_of
from preimage.threats import Threat

_RACE_STEPS = 8
# More faults than this, behind one that the identity bridges, are the insides of a single purifier.
_MOST_FINDINGS = 4


@dataclass(frozen=True)
class Diagnosis:
    views: list[View]
    """The strongest first."""
    findings: list[Finding]
    has_no_gradient: bool
    """The model's own gradient is missing, zero or not finite on most images."""
    is_blind: bool
    """No repair gave a gradient that is worth following."""
    has_only_labels: bool
    """Even the best view's scores do not move until the label does."""


def diagnose(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    is_random: bool,
    surrogates: Mapping[str, Surrogate | str],
    effort: Effort,
    batch_size: int,
) -> Diagnosis:
    own = {
        path: part.surrogate
        for path, part in model.named_modules()
        if isinstance(part, HasSurrogate)
    }
    given = {**own, **surrogates}
    call: Model = bpda(model, given) if given else model
    probe = Probe.around(call, model, x, threat)
    repairer = Repairer(probe, x, threat, effort.examples)
    x, y = x[: min(batch_size, 32)], y[: min(batch_size, 32)]
    start = threat.random_point(x)
    has_no_gradient = _dead_share(model, start, y) > 0.5

    findings = [
        Finding(
            "missing" if has_no_gradient else "misleading",
            path,
            path or "the model",
            "BPDA with the given surrogate",
        )
        for path in given
    ]
    findings += repairer.findings
    if has_no_gradient and repairer.silenced:
        findings.append(repairer.silenced)
    if is_random:
        cause = blame(repairer.random_events, "", "a random draw outside PyTorch")
        findings.append(Finding("random", *cause, f"EOT over {effort.eot_draws} draws"))
    if not any(finding.fault == "saturated" for finding in findings):
        findings += _saturation(model, start, y)
    if has_no_gradient and not findings:
        findings.append(
            Finding("missing", "", "code that the probes could not enter", "none was found")
        )

    base = View(
        "scaled", model, model, None, len(probe.first), effort.eot_draws if is_random else 1
    )
    views = [] if has_no_gradient else [base]
    if given:
        views.append(replace(base, name="given surrogates", call=call))
    if (repairs := repairer.repairs) is not None:
        if repairs != Repairs(depth=repairs.depth) or has_no_gradient:
            views.insert(0, replace(base, name="repaired", call=call, repairs=repairs))
        views.append(
            replace(base, name="softened", call=call, repairs=replace(repairs, softened=True))
        )
    if repairer.shortcut:
        views.append(replace(base, name="bypassed", call=call, repairs=repairer.shortcut))
    ranked = _race(views, x, y, threat) or [base.calibrated(x)]
    if ranked[0].name == "bypassed" and len(repairer.findings) > _MOST_FINDINGS:
        findings = [f for f in findings if f not in repairer.findings[1:] or f == findings[0]]
    is_still = scores_of(ranked[0], start) == scores_of(ranked[0], threat.random_point(x))
    is_guessing = any(
        finding.remedy == "none was found" or "fitted" in finding.remedy for finding in findings
    )
    return Diagnosis(
        ranked,
        findings,
        has_no_gradient,
        is_blind=is_guessing or _dead_share(ranked[0], start, y) > 0.5,
        has_only_labels=bool(is_still.all(1).float().mean() > 0.5),
    )


def _dead_share(model: Model, x: Tensor, y: Tensor) -> float:
    """The share of images on which the margin's gradient is zero, or mostly not a number."""
    _, gradient = climb(model, x, lambda scores: margin(scores, y))
    return float((gradient.flatten(1) == 0).all(1).float().mean())


def _saturation(model: Model, x: Tensor, y: Tensor) -> list[Finding]:
    """Scores so far apart, or so squashed, that cross-entropy no longer follows them."""
    scores, gradient = climb(model, x, lambda scores: cross_entropy(scores, y))
    if is_probability(scores):
        return [Finding("saturated", "", "an output of probabilities or labels", "their logarithm")]
    lead = -margin(scores, y)
    is_lost = (gradient.flatten(1) == 0).all(1) | (lead > 50)
    if (is_lost & (lead > 15)).float().mean() > 0.25:
        cause = (
            f"the scale of the output (the winner typically leads by {float(lead.median()):.3g})"
        )
        return [Finding("saturated", "", cause, "the margin loss on rescaled scores")]
    return []


def _race(views: list[View], x: Tensor, y: Tensor, threat: Threat) -> list[View]:
    """The views that run, ranked by how far a short attack on each gets."""
    start, entries = threat.random_point(x), []
    for view in views:
        try:
            view = view.calibrated(x)
            found = pgd(
                view,
                x,
                y,
                threat,
                steps=_RACE_STEPS,
                loss=margin,
                start=start,
                decay=True,
                confidence=None,
            )
        except Exception:  # A repair that the model's code cannot bear is simply not used.
            continue
        entries.append((view, found))

    def progress(entry: tuple[View, Tensor]) -> float:
        lead = margin(scores_of(entries[0][0], entry[1]), y).nan_to_num(0)
        return float(torch.tanh(lead / 8).mean())

    return [view for view, _ in sorted(entries, key=progress, reverse=True)]
