"""The audit as one HTML page that needs no other file."""

import base64
import io
from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

import jinja2
import numpy as np

from preimage.reports.curves import accuracy_figure
from preimage.reports.method import Summary, median_distance, method, next_steps, units
from preimage.reports.pictures import Pixels, as_png

_GALLERY_SIZE, _LEAST_GALLERY_SIZE, _GALLERY_VALUES = 24, 6, 1_200_000
_LINES = {
    "adaptive": "attacked (an upper bound)",
    "plain": "plain PGD",
    "proved": "proved (a lower bound)",
}
_ABSENT_FROM_FORMAT_1: Summary = {"controls": [], "parts": []}
_ABSENT_FROM_FORMAT_1 |= dict.fromkeys(["queries", "access", "confidence", "target"])


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _curve(report: Summary) -> str:
    curve, buffer = report["curve"], io.BytesIO()
    lines = {
        label: list(zip(curve["radii"], curve[key], strict=True))
        for key, label in _LINES.items()
        if curve[key]
    }
    figure = accuracy_figure(lines, report["threat"], curve["radius"], curve["images"])
    # Small enough for its text to be read on a phone.
    figure.set_size_inches(4.8, 3.2)
    figure.savefig(buffer, dpi=200)
    return _data_url(buffer.getvalue())


def _class_name(report: Summary, index: int) -> str:
    names = report["classes"] or []
    return str(names[index] if index < len(names) else index)


def _by_class(report: Summary) -> list[dict[str, Any]]:
    """The weakest class first."""
    groups, rows = defaultdict(list), []
    for outcome in report["outcomes"]:
        if outcome["accuracy"] is not None:
            groups[outcome["label"]].append(outcome)
    for label, group in sorted(groups.items()):
        kinds = Counter(outcome["outcome"] for outcome in group)
        errors = Counter(o["prediction"] for o in group if o["outcome"] == "broken")
        rows.append(
            {
                "name": _class_name(report, label),
                "images": len(group),
                "clean": 1 - kinds["wrong"] / len(group),
                "robust": fmean(outcome["accuracy"] for outcome in group),
                "proved": kinds["proved"] / len(group),
                "distance": median_distance(group),
                "mistake": _class_name(report, errors.most_common(1)[0][0]) if errors else "",
            }
        )
    return sorted(rows, key=lambda row: row["robust" if report["has_radius"] else "distance"])


def _attacks(report: Summary) -> list[dict[str, Any]]:
    """With the queries for each image so far, and the accuracy left, for one threat's radius."""
    rows: list[dict[str, Any]] = [{"queries": None, **attack} for attack in report["attacks"]]
    if report["queries"] and report["curve"] and report["has_radius"]:
        broken = sum(outcome["outcome"] == "broken" for outcome in report["outcomes"])
        totals = {"broke": broken, "queries": report["queries"]}
        rest = {key: max(0, total - sum(row[key] for row in rows)) for key, total in totals.items()}
        rows.append({"name": "checks and records", "runs": None, **rest})
        spent, left = 0.0, report["curve"]["adaptive"][0]
        for row in rows:
            spent += row["queries"] / report["finished"]
            left = max(left - row["broke"] / report["finished"], report["robust_accuracy"])
            row |= {"spent": spent, "left": left}
    return rows


def _gallery(report: Summary, originals: Pixels, adversarials: Pixels) -> list[dict[str, Any]]:
    size = min(_GALLERY_SIZE, max(_LEAST_GALLERY_SIZE, _GALLERY_VALUES // originals[0].size))
    broken = [outcome for outcome in report["outcomes"] if outcome["outcome"] == "broken"]
    cards = []
    for outcome in broken[:: max(1, len(broken) // size)][:size]:
        before, after = originals[outcome["index"]], adversarials[outcome["index"]]
        change = 0.5 + (after - before) / (2 * max(float(np.abs(after - before).max()), 1e-9))
        pictures = [_data_url(as_png(pixels)) for pixels in (before, after, change)]
        true, given = (_class_name(report, outcome[key]) for key in ("label", "prediction"))
        names = {"true": true, "given": given, "pictures": pictures}
        cards.append({"file": None, "threat": None, **outcome, **names})
    return cards


def _banner(report: Summary) -> str:
    """Green only for a complete audit in which most of the right answers survived."""
    robust, clean = report["robust_accuracy"], report["clean_accuracy"]
    is_trusted = report["status"] == "complete" and not report["masked"]
    if not report["has_radius"]:
        # With no radius there is nothing to pass or fail.
        return "neutral" if is_trusted else "warning"
    if report["finished"] and robust <= 0.1 * clean:
        return "bad"
    return "good" if is_trusted and robust >= max(0.5 * clean, 0.25) else "warning"


def audit_page(report: Summary, originals: Pixels, adversarials: Pixels) -> str:
    """`report` is the content of `report.json`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("preimage.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = lambda share: "–" if share is None else f"{share:.1%}"
    environment.filters["count"] = lambda number: "–" if number is None else f"{number:,.0f}"
    report = {"name": report["provenance"]["model"], **_ABSENT_FROM_FORMAT_1, **report}
    report["has_radius"] = ":" in report["threat"]
    return environment.get_template("audit.html").render(
        report,
        attacks=_attacks(report),
        banner=_banner(report),
        by_class=_by_class(report),
        gallery=_gallery(report, originals, adversarials),
        method=method(report, originals.shape[1:]),
        plots={p["threat"]: _curve(p) for p in report["parts"] or [report] if p["curve"]},
        steps=next_steps(report),
        units=units(report["threat"]),
    )
