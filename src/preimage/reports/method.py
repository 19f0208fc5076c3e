"""An audit in words: a paragraph of method, and what to do next. Both read `report.json`."""

import math
from statistics import median_low
from typing import Any

from preimage.threats import Threat

Summary = dict[str, Any]

_WIDE_INTERVAL = 0.1
_NORM_UNIT = "A norm's radius is on pixels in [0, 1]."
_UNITS = {
    "l0": "An L0 radius counts pixels, which may take any values.",
    "patch": "A patch is a square of that side, anywhere, with any values.",
    "rotate": "A rotation is in degrees, either way.",
    "shift": "A shift is in pixels along each axis, either way.",
}
_ACCESS = {
    "gradients": "The attacker had white-box access.",
    "scores": "The attacker could rely only on the model's scores.",
    "labels": "The attacker could rely only on the model's labels.",
}


def kind_of(threat: str) -> type[Threat]:
    """For a threat with or without its radius."""
    return type(Threat.parse(threat)) if ":" in threat else Threat.kind(threat)


def median_distance(outcomes: list[dict[str, Any]]) -> float:
    distances = [o.get("least_distance") for o in outcomes if o["accuracy"] is not None]
    return median_low([math.inf if d is None else d for d in distances] or [math.nan])


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def units(threats: str) -> str:
    """What the numbers measure in a report's `threat`, which may list several."""
    names = [name for threat in threats.split(", ") for name in kind_of(threat).norm.split("+")]
    return " ".join(dict.fromkeys(_UNITS.get(name, _NORM_UNIT) for name in names))


def method(report: Summary, shape: tuple[int, ...]) -> str:
    """`shape` is that of one image."""
    origin, parts, target = report["provenance"], report["parts"] or [report], report["target"]
    revision = f" (revision {origin['revision'][:7]})" if "revision" in origin else ""
    threats = _listed([part["threat"] for part in parts])
    goal = f"under the threat{'s' * (len(parts) > 1)} {threats}"
    if not report["has_radius"]:
        goal = f"to find the least change in {kind_of(threats).label} that fools it on each"
    attacks = list(dict.fromkeys(attack["name"] for part in parts for attack in part["attacks"]))
    checks = [check for part in parts for check in part["checks"]]
    signs, seen = {check["name"] for check in checks}, {c["name"] for c in checks if c["fired"]}
    remedies = list(dict.fromkeys(finding["remedy"] for finding in report["findings"]))
    aim = f"class {target}" if isinstance(target, int) else "a class chosen for each image"
    sentences = [
        f"We audited {report['name']}{revision} with preimage {origin['versions']['preimage']} "
        f"({origin['settings']['effort']} effort, seed {origin['settings']['seed']}) on "
        f"{report['finished']:,} images of {'×'.join(map(str, shape))} values, {goal}.",
        units(report["threat"]),
        target is not None and f"An attack had to reach {aim}; images of that class were left out.",
        _ACCESS.get(report["access"]),
        attacks and f"The attacks were: {'; '.join(attacks)}.",
        report["has_radius"] and "An image counts as robust only if no attack succeeded on it.",
        remedies and f"Faults in the gradient were met with: {'; '.join(remedies)}.",
        report["draws"] > 1
        and f"The model is random, so each accuracy is a mean over {report['draws']} draws.",
        signs
        and f"We tested {len(signs)} signs of gradient masking (Athalye et al., 2018), and saw "
        f"{len(seen) or 'none'}.",
        *_results(report),
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _results(report: Summary) -> list[str]:
    sentences = [f"Clean accuracy is {report['clean_accuracy']:.1%}."]
    if report["has_radius"]:
        low, high = report["robust_interval"]
        sentences.append(
            f"Robust accuracy{' against all of the threats' * bool(report['parts'])} is at most "
            f"{report['robust_accuracy']:.1%} (95% Wilson interval {low:.1%} to {high:.1%})."
        )
    else:
        sentences.append(
            f"The median least distance is at most {median_distance(report['outcomes']):.3g}, "
            "where an image that needs no change counts as 0."
        )
    if (proved := report["certified_accuracy"]) is not None:
        confidence = report["confidence"] or 1
        hedge = f", each proof holding with confidence {confidence}" * (confidence < 1)
        sentences.append(f"Certified accuracy is {proved:.1%}{hedge}.")
    if report["status"] != "complete":
        sentences.append(f"The audit was {report['status']}, so the truth may be far lower.")
    return sentences


def next_steps(report: Summary) -> list[str]:
    """The most pressing first. Text between backticks is a command."""
    clean, robust, proved = (
        report[f"{name}_accuracy"] for name in ("clean", "robust", "certified")
    )
    parts, (low, high) = report["parts"] or [report], report["robust_interval"]
    if report["status"] == "partial":
        return ["Run the same command again to go on, or raise its `--budget` or `--queries`."]
    if clean < min(0.6, 2 / len({outcome["label"] for outcome in report["outcomes"]})):
        return [
            "Clean accuracy is low, so first check how the model is fed: `--mean`, `--std`, "
            "`--size` and `--classes`."
        ]
    weakest = min(parts, key=lambda part: part["robust_accuracy"])["threat"]
    is_weak = report["has_radius"] and robust < 0.5 * clean
    has_proofs = proved is not None or bool(report["curve"] and report["curve"]["proved"])
    is_open = robust > (proved or 0)
    steps = {
        "Do not quote these figures: the checks below show why the attacks may have missed.": (
            report["status"] == "inconclusive"
        ),
        "Audit the torch module or the ONNX file if you have it, or allow more `--queries`: "
        "attacks without gradients are weaker.": is_open
        and report["access"] in ("scores", "labels"),
        "Do not rely on what hides the gradient, and do not quote plain PGD: an attacker can get "
        "round it as this audit did.": report["masked"],
        f"Train for the threat, with `preimage harden MODEL DATA --threat {weakest} -o FILE`, "
        "or use a model that has proofs, from `preimage train`.": (
            is_weak and bool(kind_of(weakest).order)
        ),
        "Use a model that has proofs for this threat, from `preimage train`.": (
            is_weak and kind_of(weakest).is_sparse
        ),
        "Train on images that are rotated and shifted by as much as the threat allows.": (
            is_weak and kind_of(weakest).is_spatial
        ),
        f"Find the radius that the model does withstand: `--threat {weakest.partition(':')[0]}` "
        "gives the whole curve.": is_weak and bool(kind_of(weakest).order),
        "Choose a radius from the curve, and audit at it for the tightest figure and for a gate.": (
            not report["has_radius"]
        ),
        f"Audit more images: with {report['finished']:,}, the interval is {100 * (high - low):.0f} "
        "points wide.": not is_weak and report["has_radius"] and high - low > _WIDE_INTERVAL,
        "Before you publish, repeat the audit with `--effort thorough`.": (
            not is_weak and is_open and report["provenance"]["settings"]["effort"] != "thorough"
        ),
        "Audit other kinds of threat too, by repeating `--threat`: robustness to one says little "
        "about the others.": not is_weak and len(parts) == 1,
        "An attack gives only an upper bound. For a lower one, use a model that has proofs, from "
        "`preimage train` or `preimage.smooth`.": not (is_weak or has_proofs),
    }
    return [step for step, applies in steps.items() if applies] or [
        f"Keep the result from slipping: `--fail-under {int(100 * low)}%` makes the audit a test."
    ]
