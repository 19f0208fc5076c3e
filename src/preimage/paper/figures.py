"""Figures 3 to 5, and one for the paper's central idea."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure

from preimage.paper import cells
from preimage.paper.cells import Cell
from preimage.paper.columns import ATLAS_L2, GAN, PUBLISHED
from preimage.paper.experiment import SOLVER_STEPS, Experiment
from preimage.paper.tables import FASHION, MNIST, RADII, linf
from preimage.reports import paper_plots

Measured = Mapping[Cell, Mapping[str, Any]]

REPEATS = [Cell(MNIST, PUBLISHED, cells.SOLVER_RUN, repeat=repeat) for repeat in range(5)]
_LOSSES = [Cell(MNIST, c, cells.LOSSES, linf(r)) for c in (GAN, ATLAS_L2) for r in RADII]


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    cells: Sequence[Cell]
    draw: Callable[[Experiment, Measured], Figure]


def _overlays(data: str, labels: Sequence[int], experiment: Experiment, _: Measured) -> Figure:
    images, model = experiment.test_sets[data], experiment.model(data, GAN)
    x = torch.stack([images.images[images.labels == label][0] for label in labels])
    found = model.invert(x)
    queries, closest, losses = (part.numpy(force=True) for part in (x, found.images, found.losses))
    return paper_plots.overlays_figure(queries, closest, losses, model.classes)


def _solver_effort(_: Experiment, measured: Measured) -> Figure:
    grids = torch.tensor([measured[cell]["by_steps_and_starts"] for cell in REPEATS])
    return paper_plots.solver_figure(grids.numpy(), SOLVER_STEPS, measured[REPEATS[0]]["images"])


def _losses(_: Experiment, measured: Measured) -> Figure:
    names = {GAN: "mnist-gan", ATLAS_L2: "mnist"}
    return paper_plots.losses_figure(
        {f"{names[cell.column]} at {cell.threat}": measured[cell] for cell in _LOSSES}
    )


_OVERLAY = (
    "The first test image of four classes, and each class's closest image from `{}` laid over it. "
    "The query is magenta and the generated image green, so agreement is white."
)
PLOTS = {
    "figure-3": Plot(
        "Figure 3: closest images on Fashion-MNIST",
        _OVERLAY.format("fashion-mnist-gan"),
        [],
        partial(_overlays, FASHION, (9, 1, 5, 3)),
    ),
    "figure-4": Plot(
        "Figure 4: closest images on MNIST",
        _OVERLAY.format("mnist-gan"),
        [],
        partial(_overlays, MNIST, (7, 2, 0, 4)),
    ),
    "figure-5": Plot(
        "Figure 5: accuracy against the starts N and the steps T",
        "The published solver on `mnist-gan`, with no attack: the mean and standard deviation over "
        "five sets of random starts.",
        REPEATS,
        _solver_effort,
    ),
    "losses": Plot(
        "The central idea: can a generator come close to an adversarial image?",
        "Each point is one MNIST image, clean or after 40 steps of PGD. Below the diagonal a rival "
        "wins. The attack also tries to keep that rival's image close, so that the model does not "
        "call the result unfamiliar; grey points are those where it does. Each panel counts the "
        "mistakes that look familiar. A few outliers lie beyond the axes.",
        _LOSSES,
        _losses,
    ),
}
