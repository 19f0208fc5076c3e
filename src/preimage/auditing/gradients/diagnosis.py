"""From an unmodified model to the views that attack it best, and the reasons why."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from preimage.attacks.approximations import Surrogate, bpda
from preimage.attacks.gradient import climb, margin_pgd
from preimage.attacks.losses import cross_entropy, margin
from preimage.auditing.gradients.dequantised import dequantised
from preimage.auditing.gradients.fidelity import Probe, cosine
from preimage.auditing.gradients.findings import Finding, blame
from preimage.auditing.gradients.repair import Repairer, is_probability
from preimage.auditing.gradients.tracer import Repairs
from preimage.auditing.gradients.views import View
from preimage.protocols import HasSurrogate
from preimage.targets.calls import Model, scores_of
from preimage.targets.model_state import same_draws
from preimage.targets.target import Access, Target
from preimage.threats import Threat

_RACE_STEPS = 6
# A repair must gain this much over the model's own gradient, in `_race`, to be believed.
_CLEAR_GAIN = 0.1
# More faults than this, behind one that the identity bridges, are the insides of a single purifier.
_MOST_FINDINGS = 4


@dataclass(frozen=True)
class Diagnosis:
    views: list[View]
    """The strongest first."""
    findings: list[Finding]
    access: Access
    """What the best view can be relied on for."""
    has_gradient: bool
    """Whether it has any gradient, if only a guessed one."""
    has_scores: bool
    """Whether its scores move before its label does."""
    is_sound: bool = False
    """Whether the model's own gradient is as good as any repair of it."""
    has_no_gradient: bool = False
    """The model's own gradient is missing, zero or not finite on most images."""
    queries: int = 0

    @property
    def softened(self) -> View:
        """The view whose gradient also sees beyond flat stretches, if there is one."""
        return next((view for view in self.views if view.name == "softened"), self.views[0])

    @property
    def exact(self) -> list[View]:
        """The others, which are better near an optimum."""
        return [view for view in self.views if view.name != "softened"] or self.views


def diagnose(
    target: Target,
    pool: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    draws: int,
    surrogates: Mapping[str, Surrogate | str],
    examples: int,
) -> Diagnosis:
    """`y` labels the first images of `pool`. A random model's views are means over `draws` runs."""
    model, x, asked = target.module, pool[: len(y)], target.queries
    base, start = View("scaled", target, model, draws=draws), threat.random_point(x)
    if threat.is_spatial:  # Three numbers are swept, and need no gradient.
        views, has_scores = [base.calibrated(x[:8])], target.offers > Access.LABELS
        return Diagnosis(
            views, [], target.offers, False, has_scores, queries=target.queries - asked
        )
    if target.offers < Access.GRADIENTS:
        views = [base.calibrated(x[:8])]
        access, has_scores = _without_gradient(views[0], x[:8], y[:8], threat)
        return Diagnosis(views, [], access, False, has_scores, queries=target.queries - asked)

    parts = model.named_modules()
    own = {path: part.surrogate for path, part in parts if isinstance(part, HasSurrogate)}
    given = {**own, **surrogates}
    call: Model = bpda(model, given, through=target) if given else target
    has_no_gradient = _dead_share(target, start, y) > 0.5
    if given:
        _dead_share(
            call, start, y
        )  # A surrogate that does not fit is an error, and is raised here.
    probe = Probe.around(call, model, pool, threat)
    repairer = Repairer(probe, pool, threat, examples)
    base = replace(base, safe_batch=len(probe.first))
    repaired = _repaired_views(base, call, repairer, bool(given), has_no_gradient)
    ranked = _race([*([] if has_no_gradient else [base]), *repaired], x, y, threat)
    progress = {view.name: reached for view, reached in ranked}
    # The softened view is slower and less exact, so it must lead clearly.
    ranked.sort(key=lambda entry: _CLEAR_GAIN * (entry[0].name == "softened") - entry[1])
    views = [view for view, _ in ranked] or [base.calibrated(x)]
    best = max((p for name, p in progress.items() if name != "softened"), default=0)
    is_sound = progress.get("scaled", -torch.inf) >= best - _CLEAR_GAIN
    is_sound = is_sound and _is_first_order(target, start, y, threat)

    fault = "missing" if has_no_gradient else "misleading"
    findings = [Finding(fault, p, p or "the model", "BPDA with the given surrogate") for p in given]
    if is_sound:
        views = [view for view in views if view.name in ("scaled", "softened", "given surrogates")]
    elif views[0].name == "dequantised":
        findings.append(Finding(fault, "", "quantisation", "the gradient of a float copy"))
    elif views[0].name == "inner scores" and repairer.inner:
        findings.append(repairer.inner[1])
    else:
        is_purifier = views[0].name == "bypassed" and len(repairer.findings) > _MOST_FINDINGS
        findings += repairer.findings[: 1 if is_purifier else None]
        findings += [repairer.silenced] if has_no_gradient and repairer.silenced else []
    if draws > 1:
        cause = blame(repairer.random_events, "", "a random draw outside PyTorch")
        findings.append(Finding("random", *cause, f"EOT over {draws} draws"))
    if not any(finding.fault == "saturated" for finding in findings):
        findings += _saturation(target, start, y)
    if has_no_gradient and not findings:
        findings.append(
            Finding(fault, "", "code that the probes could not enter", "none was found")
        )

    has_gradient = is_sound or _dead_share(views[0], start, y) <= 0.5
    access, has_scores = Access.GRADIENTS, True
    is_exact = is_sound or views[0].name == "dequantised"
    if not has_gradient or (repairer.is_guessing and not is_exact):
        access, has_scores = _without_gradient(views[0], x, y, threat)
    figures = has_gradient, has_scores, is_sound, has_no_gradient, target.queries - asked
    return Diagnosis(views, findings, access, *figures)


def _repaired_views(
    base: View, call: Model, repairer: Repairer, has_given: bool, has_no_gradient: bool
) -> list[View]:
    """The likeliest first, since it is the one whose scores judge the race."""
    views = [replace(base, name="given surrogates", call=call)] if has_given else []
    if has_no_gradient and isinstance(base.call, Target) and (copy := dequantised(base.call)):
        views.insert(0, replace(base, name="dequantised", call=copy))
    if (repairs := repairer.repairs) is not None:
        is_changed = repairs != Repairs(depth=repairs.depth) or has_no_gradient
        options = {
            "repaired": repairs if is_changed else None,
            "softened": replace(repairs, softened=True),
            "bypassed": repairer.shortcut,
            "inner scores": repairer.inner and replace(repairs, scores=repairer.inner[0]),
        }
        views += [replace(base, name=n, call=call, repairs=r) for n, r in options.items() if r]
    return views


def _without_gradient(view: View, x: Tensor, y: Tensor, threat: Threat) -> tuple[Access, bool]:
    """Whether scores can stand in for a gradient, and whether they move at all.

    They can if small changes add up: then finite differences mean something.
    """
    start = threat.random_point(x)
    first, second = (
        0.05 * (torch.rand_like(x) < 4 / x[0].numel()) * (0.5 - start).sign() for _ in "ab"
    )
    at_start, *moved = (
        margin(scores_of(view, point), y).nan_to_num(0, 0, 0)
        for point in (start, start + first, start + second, (start + first + second).clamp(0, 1), x)
    )
    has_scores = bool((moved[3] != at_start).float().mean() >= 0.5)
    rises = [lead - at_start for lead in moved]
    adds_up = (rises[2] != 0).float().mean() >= 0.5 and cosine(rises[0] + rises[1], rises[2]) > 0.8
    return Access.SCORES if adds_up and view.draws == 1 else Access.LABELS, has_scores


def _dead_share(model: Model, x: Tensor, y: Tensor) -> float:
    """The share of images on which the margin's gradient is zero, or mostly not a number."""
    _, gradient = climb(model, x, lambda scores: margin(scores, y))
    return float((gradient.flatten(1) == 0).all(1).float().mean())


def _is_first_order(model: Model, x: Tensor, y: Tensor, threat: Threat) -> bool:
    """Whether a short step along the gradient raises the margin by about what it promises."""
    with same_draws():
        scores, gradient = climb(model, x, lambda scores: margin(scores, y))
    moved = (x + threat.radius / 20 * threat.steepest(gradient, x)).clamp(0, 1)
    with same_draws():
        rise = margin(scores_of(model, moved), y) - margin(scores, y)
    ratio = float((rise / (gradient * (moved - x)).flatten(1).sum(1)).nanmedian())
    # Half precision may round so short a step away.
    return 0.1 < ratio < 5 or bool((rise == 0).float().mean() > 0.25)


def _saturation(model: Model, x: Tensor, y: Tensor) -> list[Finding]:
    """Scores so far apart, or so squashed, that cross-entropy no longer follows them."""
    scores, gradient = climb(model, x, lambda scores: cross_entropy(scores, y))
    lead, is_lost = -margin(scores, y), (gradient.flatten(1) == 0).all(1)
    if is_probability(scores):
        cause = "an output of probabilities or labels"
        return [Finding("saturated", "", cause, "their logarithm")] * (
            is_lost.float().mean() > 0.25
        )
    if ((is_lost | (lead > 50)) & (lead > 15)).float().mean() > 0.25:
        cause = (
            f"the scale of the output (the winner typically leads by {float(lead.median()):.3g})"
        )
        return [Finding("saturated", "", cause, "the margin loss on rescaled scores")]
    return []


def _race(views: list[View], x: Tensor, y: Tensor, threat: Threat) -> list[tuple[View, float]]:
    """The views that run, each with how far a short attack on each gets in labels and scores."""
    start, entries = threat.random_point(x), []
    for view in views:
        try:
            view = view.calibrated(x)
            found = margin_pgd(view, x, y, threat, steps=_RACE_STEPS, start=start, confidence=None)
        except Exception:  # A repair that the model's code cannot bear is simply not used.
            continue
        entries.append((view, found))
    judge = next((view for view, _ in entries if view.name == "repaired"), None)

    def progress(found: Tensor) -> float:
        lead = margin(scores_of(judge or entries[0][0], found), y).nan_to_num(0)
        return float((torch.tanh(lead / 8) + (lead > 0)).mean())

    return [(view, progress(found)) for view, found in entries]
