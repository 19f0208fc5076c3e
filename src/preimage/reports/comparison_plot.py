"""Several audits in one figure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from preimage.reports.curves import radius_label
from preimage.reports.figures import GREY
from preimage.reports.tables import plain

_LONGEST_NAME = 36


class Series(NamedTuple):
    name: str
    results: Sequence[Sequence[float]]
    """For each threat: a figure, and the ends of its interval."""
    curve: dict[str, Any] | None


def comparison_figure(series: Sequence[Series], threats: Sequence[str], has_radius: bool) -> Figure:
    """A panel of intervals for each threat, then one of the curves if there are any."""
    curves = {row: one.curve for row, one in enumerate(series) if one.curve}
    count, scale = len(threats) + bool(curves), 100 if has_radius else 1
    size = 2.5 + 2.6 * count + 1.5 * bool(curves), max(3.4, 1 + 0.3 * len(series))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, count, squeeze=False)[0]
    for column, (threat, axes) in enumerate(zip(threats, panels, strict=False)):
        for row, one in enumerate(series):
            value, low, high = (scale * number for number in one.results[column])
            axes.plot([low, high], [row, row], color=f"C{row}", linewidth=2, clip_on=False)
            axes.plot([value], [row], "o", color=f"C{row}", clip_on=False)
        names = ["" if column else _short(one.name) for one in series]
        axes.set_yticks(range(len(series)), names, parse_math=False)
        axes.set(
            title=threat, ylim=(len(series) - 0.5, -0.5), xlim=(0, 100 if has_radius else None)
        )
        axes.set_xlabel("robust accuracy (%)" if has_radius else "median least distance")
    for row, curve in curves.items():
        for key, style in (("adaptive", "-"), ("proved", "--")):
            if shares := curve[key]:
                percent = [100 * share for share in shares]
                panels[-1].plot(curve["radii"], percent, style, color=f"C{row}", clip_on=False)
    if curves:
        panels[-1].set(xlabel=radius_label(threats[0]), ylabel="accuracy (%)")
        panels[-1].set(xlim=(0, None), ylim=(0, 100))
        panels[-1].set_title("attacked (solid), proved (dashed)", color=GREY, fontsize="medium")
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure


def _short(name: str) -> str:
    return plain(name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}")
