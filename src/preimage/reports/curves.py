"""Accuracy against the radius of a threat."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from preimage.reports.figures import BLUE, GREEN, GREY, ORANGE
from preimage.reports.method import kind_of

Curve = Sequence[Sequence[float]]
"""Points of radius and accuracy."""


def radius_label(threat: str) -> str:
    kind = kind_of(threat)
    if kind.is_spatial:
        return f"largest {kind.label}"
    return f"{kind.label} radius, {'in pixels' if kind.is_sparse else 'on pixels in [0, 1]'}"


def accuracy_figure(
    curves: Mapping[str, Curve], threat: str, radius: float | None, images: int
) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, points), colour in zip(curves.items(), (BLUE, ORANGE, GREEN), strict=False):
        radii, shares = zip(*points, strict=True)
        marker = "o" if len(radii) < 20 else ""
        percent = [100 * share for share in shares]
        axes.plot(radii, percent, label=name, color=colour, marker=marker, ms=4, clip_on=False)
    if radius is not None:
        axes.axvline(radius, color=GREY, linestyle=":", linewidth=1)
    axes.set_xlabel(radius_label(threat))
    axes.set_ylabel(f"accuracy on {images:,} images (%)")
    axes.set_xlim(left=0)
    axes.set_ylim(0, 100)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure
