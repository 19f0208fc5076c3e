"""The paper's claims, each decided from the intervals of the cells that bear on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from preimage.auditing.results.statistics import wilson
from preimage.paper import cells, tables
from preimage.paper.cells import Cell
from preimage.paper.columns import ATLAS_LINF, DEFENSE_GAN, FGSM_STRONG, GAN, PGD_TRAINED, PUBLISHED
from preimage.paper.figures import REPEATS, Measured
from preimage.paper.tables import FASHION, MNIST, RADII, linf

HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"


@dataclass(frozen=True)
class Prefix:
    """A solver run, cut short at one of its recorded steps and after some of its starts."""

    cell: Cell
    step: int
    start: int


Side = Cell | Prefix | float
"""A number is a figure in percent."""
Comparison = tuple[Side, Side]
"""The first should be the higher."""


@dataclass(frozen=True)
class Claim:
    text: str
    comparisons: Callable[[float], Sequence[Comparison]]
    has_radius: bool = True


def _black_box_pgd(column: str) -> Callable[[float], list[Comparison]]:
    return lambda radius: [
        (Cell(MNIST, column, cells.PGD, linf(round(epsilon * radius / 0.3, 2)), "A"), figure)
        for epsilon, figure in tables.BLACK_BOX_PGD.items()
    ]


def _black_box(
    data: str, rival: str | None, column: str = GAN
) -> Callable[[float], list[Comparison]]:
    def comparisons(radius: float) -> list[Comparison]:
        figures = tables.BLACK_BOX_FGSM[data]
        ours = {name: Cell(data, column, cells.FGSM, linf(radius), name) for name in figures}
        return [
            (cell, replace(cell, column=rival) if rival else figures[name][0])
            for name, cell in ours.items()
        ]

    return comparisons


def _white_box(data: str, is_adaptive: bool) -> Callable[[float], list[Comparison]]:
    figures = {measure: row[0] for measure, row in tables.WHITE_BOX[data].items()}
    figures = {cells.MARGIN_PGD: figures[cells.PGD]} if is_adaptive else figures
    return lambda radius: [(Cell(data, GAN, m, linf(radius)), f) for m, f in figures.items()]


def _beats_bpda(data: str) -> Callable[[float], list[Comparison]]:
    return lambda radius: [
        (
            Cell(data, GAN, cells.MARGIN_PGD, linf(radius)),
            Cell(data, DEFENSE_GAN, cells.MARGIN_PGD, linf(radius)),
        )
    ]


def _atlas_beats_the_paper(data: str, black_box: str, white_box: str) -> Claim:
    best = max(row[0] for row in tables.WHITE_BOX[data].values())
    return Claim(
        f"Ours: the L∞ atlas of {data} beats the paper's method in Table {black_box}, "
        f"and with its proved accuracy in Table {white_box}",
        lambda radius: [
            *_black_box(data, None, ATLAS_LINF)(radius),
            (Cell(data, ATLAS_LINF, cells.PROVED, linf(radius)), best),
        ],
    )


def _unseen(data: str, threat: str) -> Claim:
    pair = tuple(Cell(data, column, cells.AUDIT, threat) for column in (ATLAS_LINF, PGD_TRAINED))
    text = f"The L∞ atlas of {data} beats adversarial training at `{threat}`, new to both"
    return Claim(text, lambda _: [(pair[0], pair[1])], False)


def _prior_helps(data: str, name: str) -> Claim:
    pair = Cell(data, PUBLISHED, cells.SOLVER_RUN), Cell(data, PUBLISHED, cells.NO_PRIOR)
    return Claim(f"Table VI: log P raises accuracy on {name}", lambda _: [pair], False)


CLAIMS = [
    Claim(
        "Inversion classifies clean images as well as the paper says",
        lambda _: [(Cell(data, GAN), figure) for data, figure in tables.CLEAN_ACCURACY.items()],
        False,
    ),
    Claim(
        "Table I: black-box PGD leaves the paper's figures (its 0.4 is 0.2 or 0.4)",
        _black_box_pgd(GAN),
    ),
    Claim("Table II: black-box FGSM leaves the paper's figures", _black_box(MNIST, None)),
    Claim("Table II: inversion beats Defense-GAN", _black_box(MNIST, DEFENSE_GAN)),
    Claim("Table III: black-box FGSM leaves the paper's figures", _black_box(FASHION, None)),
    Claim("Table III: inversion beats Defense-GAN", _black_box(FASHION, DEFENSE_GAN)),
    Claim("Table III: inversion beats adversarial training", _black_box(FASHION, FGSM_STRONG)),
    Claim("Table IV: attacks on the hinge leave the paper's figures", _white_box(MNIST, False)),
    Claim("Table IV: that much survives an attack on the margin", _white_box(MNIST, True)),
    Claim("Table IV: it beats Defense-GAN, when that attack uses BPDA", _beats_bpda(MNIST)),
    Claim("Table V: attacks on the hinge leave the paper's figures", _white_box(FASHION, False)),
    Claim("Table V: that much survives an attack on the margin", _white_box(FASHION, True)),
    Claim("Table V: it beats Defense-GAN, when that attack uses BPDA", _beats_bpda(FASHION)),
    _prior_helps(MNIST, "MNIST"),
    _prior_helps(FASHION, "Fashion-MNIST"),
    Claim("Figure 5: 10 starts beat 1", lambda _: [(REPEATS[0], Prefix(REPEATS[0], -1, 0))], False),
    Claim("Figure 5: 200 steps beat 5", lambda _: [(REPEATS[0], Prefix(REPEATS[0], 0, -1))], False),
    Claim(
        "The generator cannot come close to an adversarial image: for over 90% of images, "
        "an attack finds no mistake that looks familiar",
        lambda radius: [(Cell(MNIST, GAN, cells.LOSSES, linf(radius)), 90.0)],
    ),
    *(_unseen(data, threat) for data, both in tables.UNSEEN_THREATS.items() for threat in both),
    Claim(
        "Ours: the L∞ atlas of mnist beats the paper's method in Table I",
        _black_box_pgd(ATLAS_LINF),
    ),
    _atlas_beats_the_paper(MNIST, "II", "IV"),
    _atlas_beats_the_paper(FASHION, "III", "V"),
]


def _interval(side: Side, measured: Measured) -> tuple[float, float, float]:
    """The share, and how far its 95% interval reaches below and above it."""
    if isinstance(side, float):
        return side / 100, 0, 0
    if isinstance(side, Prefix):
        values = measured[side.cell]
        share = values["by_steps_and_starts"][side.step][side.start]
    else:
        values = measured[side]
        share = values["accuracy"]
    low, high = wilson(share, values["images"])
    return share, share - low, high - share


def decide(comparisons: Sequence[Comparison], measured: Measured) -> str:
    """By Newcombe's interval for each difference."""
    verdicts = set()
    for pair in comparisons:
        (first, down, up), (second, other_down, other_up) = (_interval(s, measured) for s in pair)
        is_above = first - second > math.hypot(down, other_up)
        is_below = second - first > math.hypot(up, other_down)
        verdicts.add(HOLDS if is_above else FAILS if is_below else UNDECIDED)
    return next(verdict for verdict in (FAILS, UNDECIDED, HOLDS) if verdict in verdicts)


def verdicts(measured: Measured) -> list[dict[str, Any]]:
    """For each claim whose cells were all measured."""
    rows = []
    for claim in CLAIMS:
        try:
            half, whole = (decide(claim.comparisons(radius), measured) for radius in RADII)
        except KeyError:
            continue
        if half == whole:
            verdict = half + (" at either radius" if claim.has_radius and half != HOLDS else "")
            verdict += " at both radii" if claim.has_radius and half == HOLDS else ""
        elif (half, whole) == (HOLDS, FAILS):
            verdict = "holds only at 0.15"
        else:
            verdict = f"{half} at 0.15; {whole} at 0.3"
        rows.append({"claim": claim.text, "verdict": verdict})
    return rows
