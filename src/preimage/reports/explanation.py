"""The picture that explains a label."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from preimage.reports.figures import GREEN, GREY
from preimage.reports.pictures import Pixels, as_picture

_MOST_CLASSES = 12


def overlay(query: Pixels, closest: Pixels) -> Pixels:
    """The query in magenta and a class's image in green, so that agreement is white."""
    return np.stack([query.mean(0), closest.mean(0), query.mean(0)])


def explanation_figure(
    seen: Pixels, images: Pixels, losses: Pixels, classes: Sequence[str], unfamiliar: bool
) -> Figure:
    """For the query `seen [C, H, W]`, and each class's `images [K, C, H, W]` and `losses [K]`."""
    shown, winner = sorted(np.argsort(losses)[:_MOST_CLASSES]), int(losses.argmin())
    columns, aspect = len(shown) + 1, min(max(seen.shape[1] / seen.shape[2], 0.3), 2)
    figure = Figure(figsize=(max(columns, 6), 2 * aspect + 1), layout="constrained")
    top, bottom = figure.subplots(2, columns)
    show_panel(top[0], seen, "what the\nmodel saw", False)
    bottom[0].axis("off")
    legend = "laid over it:\nmagenta, the\nimage; green,\nthe class"
    bottom[0].text(0.5, 0.5, legend, ha="center", va="center", size=8, color=GREY)
    for column, index in enumerate(shown, start=1):
        name = "".join(c if c.isprintable() else "?" for c in classes[index][:13])
        show_panel(top[column], images[index], f"{name}\nloss {losses[index]:.1f}", index == winner)
        show_panel(bottom[column], overlay(seen, images[index]), "", index == winner)
    title = "Each class's closest image. The least loss wins"
    if len(shown) < len(classes):
        title += f" (the best {len(shown)} of {len(classes)} classes)"
    figure.suptitle(title + (", but this image is unfamiliar." if unfamiliar else "."), size=10)
    return figure


def show_panel(axes: Axes, pixels: Pixels, title: str, is_winner: bool) -> None:
    axes.imshow(as_picture(pixels).convert("RGB"), interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    colour, weight = (GREEN, "bold") if is_winner else (GREY, "normal")
    axes.set_title(title, size=9, color=colour, weight=weight, parse_math=False)
    axes.spines[:].set(color=colour, linewidth=4 if is_winner else 0)
