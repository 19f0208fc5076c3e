"""The plots of the paper's reproduction."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from preimage.reports.explanation import overlay, show_panel
from preimage.reports.figures import BLUE, GREY, ORANGE
from preimage.reports.pictures import Pixels


def overlays_figure(x: Pixels, images: Pixels, losses: Pixels, classes: Sequence[str]) -> Figure:
    """For queries `[N, C, H, W]`, closest `images [N, K, C, H, W]` and `losses [N, K]`."""
    figure = Figure(figsize=(0.9 * (len(classes) + 1), 1.25 * len(x)), layout="constrained")
    for row, (first, *others) in enumerate(figure.subplots(len(x), len(classes) + 1)):
        show_panel(first, x[row], "query", False)
        for index, axes in enumerate(others):
            title = f"{classes[index]}\n{losses[row, index]:.1f}"
            is_winner = index == losses[row].argmin()
            show_panel(axes, overlay(x[row], images[row, index]), title, is_winner)
    return figure


def solver_figure(accuracies: Pixels, steps: Sequence[int], images: int) -> Figure:
    """For `accuracies [repeats, steps, starts]`."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    starts = range(1, accuracies.shape[2] + 1)
    panels = [
        (starts, accuracies[:, -1], f"starts N, with T = {steps[-1]}"),
        (steps, accuracies[:, :, -1], f"steps T, with N = {starts[-1]}"),
    ]
    for axes, (places, runs, label) in zip(figure.subplots(1, 2), panels, strict=True):
        spread = 100 * runs.std(0, ddof=1)
        axes.errorbar(places, 100 * runs.mean(0), spread, color=BLUE, marker="o", capsize=3)
        axes.set(xlabel=label, ylabel=f"accuracy on {images:,} images (%)")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure


def losses_figure(panels: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Each panel has the true class's and the best rival's losses `[2, N]`, clean and attacked."""
    size = min(6, *(6000 / panel["images"] for panel in panels.values()))
    figure = Figure(figsize=(2.8 * len(panels), 3.2), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        clean, attacked, is_odd = (
            np.array(panel[key]) for key in ("clean", "attacked", "unfamiliar")
        )
        for name, points, colour in [
            ("clean", clean, BLUE),
            ("attacked", attacked[:, ~is_odd], ORANGE),
            ("attacked, unfamiliar", attacked[:, is_odd], GREY),
        ]:
            axes.scatter(*points, s=size, color=colour, alpha=0.6, linewidths=0, label=name)
        top = 1.25 * max(np.quantile(points, 0.98) for points in (clean, attacked))
        axes.plot([0, top], [0, top], color=GREY, linewidth=1)
        axes.set(xlim=(0, top), ylim=(0, top), aspect="equal", xlabel="loss of the true class")
        found = f"familiar mistakes: {1 - panel['accuracy']:.1%} of {panel['images']:,}"
        axes.set_title(f"{title}\n{found}", size=9)
    figure.axes[0].set_ylabel("loss of the best rival")
    scale = (24 / size) ** 0.5
    figure.axes[0].legend(frameon=False, loc="lower right", fontsize=8, markerscale=scale)
    return figure
