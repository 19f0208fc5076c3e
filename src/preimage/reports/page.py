"""The audit as one HTML page that needs no other file."""

import base64
import io
from typing import Any

import jinja2
import numpy as np

from preimage.reports.curves import accuracy_figure
from preimage.reports.pictures import Pixels, as_png

_GALLERY_SIZE = 24
_LINES = {
    "adaptive": "adaptive attacks (an upper bound)",
    "plain": "plain PGD",
    "proved": "proved (a lower bound)",
}


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _curve(report: dict[str, Any]) -> str:
    curve, buffer = report["curve"], io.BytesIO()
    lines = {
        label: list(zip(curve["radii"], curve[key], strict=True))
        for key, label in _LINES.items()
        if curve[key]
    }
    norm = report["threat"].partition(":")[0]
    accuracy_figure(lines, norm, curve["radius"], curve["images"]).savefig(buffer, dpi=160)
    return _data_url(buffer.getvalue())


def _gallery(
    report: dict[str, Any], originals: Pixels, adversarials: Pixels
) -> list[dict[str, Any]]:
    def name(index: int) -> str:
        names = report["classes"] or []
        return str(names[index] if index < len(names) else index)

    broken = [outcome for outcome in report["outcomes"] if outcome["outcome"] == "broken"]
    cards = []
    for outcome in broken[:: max(1, len(broken) // _GALLERY_SIZE)][:_GALLERY_SIZE]:
        before, after = originals[outcome["index"]], adversarials[outcome["index"]]
        change = 0.5 + (after - before) / (2 * max(float(np.abs(after - before).max()), 1e-9))
        pictures = [_data_url(as_png(pixels)) for pixels in (before, after, change)]
        names = {"true": name(outcome["label"]), "given": name(outcome["prediction"])}
        cards.append({"file": None, **outcome, **names, "pictures": pictures})
    return cards


def _banner(report: dict[str, Any]) -> str:
    """Green only for a complete audit in which most of the right answers survived."""
    robust, clean = report["robust_accuracy"], report["clean_accuracy"]
    if report["finished"] and robust <= 0.1 * clean:
        return "bad"
    is_trusted = report["status"] == "complete" and not report["masked"]
    return "good" if is_trusted and robust >= max(0.5 * clean, 0.25) else "warning"


def audit_page(report: dict[str, Any], originals: Pixels, adversarials: Pixels) -> str:
    """`report` is the content of `report.json`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("preimage.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}%"
    gallery = _gallery(report, originals, adversarials)
    return environment.get_template("audit.html").render(
        {"name": report["provenance"]["model"], "controls": [], "queries": None} | report,
        plot=report["curve"] and _curve(report),
        gallery=gallery,
        banner=_banner(report),
    )
