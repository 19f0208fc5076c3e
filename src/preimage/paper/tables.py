"""The layout of Tables I to VI, with the figures of Alirezaei and Tasdizen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from preimage.paper import cells
from preimage.paper.cells import Cell
from preimage.paper.columns import (
    ATLAS_LINF,
    ATLASES,
    DEFENSE_GAN,
    FGSM_STRONG,
    FGSM_WEAK,
    GAN,
    PGD_TRAINED,
    PUBLISHED,
)

MNIST, FASHION = "mnist", "fashion-mnist"
RADII = (0.15, 0.3)
CLEAN_ACCURACY = {MNIST: 97.50, FASHION: 84.48}
BLACK_BOX_PGD = {0.3: 95.76, 0.4: 94.94}
# The paper's method, Defense-GAN, and adversarial training at 0.3 and at 0.15.
BLACK_BOX_FGSM = {
    MNIST: {"B": (96.09, 93.12, 96.54, 62.23), "E": (95.63, 91.39, 96.68, 93.27)},
    FASHION: {"B": (77.56, 58.60, 73.93, 66.00), "E": (72.13, 47.90, 69.45, 56.38)},
}
WHITE_BOX = {
    MNIST: {cells.FGSM: (86.38, 98.10, 94.90), cells.PGD: (85.77, 98.90, 92.00)},
    FASHION: {cells.FGSM: (41.80, 81.40, 73.90), cells.PGD: (36.92, 85.20, 71.70)},
}
DEFENSE_GAN_UNDER_BPDA = {MNIST: 55.00, FASHION: 26.61}
WITHOUT_PRIOR = {MNIST: 86.71, FASHION: 82.08}

_SET_NAMES = {MNIST: "MNIST", FASHION: "Fashion-MNIST"}
_ROW_NAMES = {
    cells.LONG_PGD: "PGD, steps of radius / 10",
    cells.MARGIN_PGD: "PGD on the margin",
    cells.AUDIT: "Full audit",
    cells.PROVED: "Proved",
}


@dataclass(frozen=True)
class Row:
    label: str
    threat: str
    cells: Mapping[str, Cell] = field(default_factory=dict)
    published: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Row]


def linf(radius: float) -> str:
    return f"linf:{radius:g}"


def _ours(
    data: str, columns: Sequence[str], measure: str, threat: str, substitute: str | None = None
) -> Row:
    label = _ROW_NAMES.get(measure, measure) + (f", substitute {substitute}" if substitute else "")
    row = {column: Cell(data, column, measure, threat, substitute) for column in columns}
    return Row(label, threat, row)


def _theirs(label: str, epsilon: float | None, figures: Sequence[float]) -> Row:
    published = dict(zip((GAN, DEFENSE_GAN, FGSM_STRONG, FGSM_WEAK), figures, strict=False))
    return Row(label, f"ε = {epsilon}" if epsilon else "", {}, published | {PUBLISHED: figures[0]})


def _clean(data: str, columns: Sequence[str]) -> list[Row]:
    # Table VI's run of the published solver is this very measurement.
    ours = {c: Cell(data, c, cells.SOLVER_RUN if c == PUBLISHED else cells.CLEAN) for c in columns}
    return [_theirs("No attack", None, [CLEAN_ACCURACY[data]]), Row("No attack", "", ours)]


def _black_box_pgd() -> Table:
    columns = (GAN, PUBLISHED, *ATLASES)
    rows = _clean(MNIST, columns)
    for epsilon, figure in BLACK_BOX_PGD.items():
        rows.append(_theirs("PGD, substitute A", epsilon, [figure]))
        rows += [_ours(MNIST, columns, cells.PGD, linf(r), "A") for r in (epsilon / 2, epsilon)]
        rows.append(_ours(MNIST, (GAN, *ATLASES), cells.LONG_PGD, linf(epsilon), "A"))
    return Table("Table I: black-box PGD on MNIST", columns, rows)


def _black_box_fgsm(number: str, data: str) -> Table:
    columns = (GAN, PUBLISHED, DEFENSE_GAN, FGSM_STRONG, FGSM_WEAK, *ATLASES)
    rows = _clean(data, columns)
    for substitute, figures in BLACK_BOX_FGSM[data].items():
        rows.append(_theirs(f"FGSM, substitute {substitute}", 0.3, figures))
        rows += [_ours(data, columns, cells.FGSM, linf(r), substitute) for r in RADII]
    return Table(f"Table {number}: black-box FGSM on {_SET_NAMES[data]}", columns, rows)


def _white_box(number: str, data: str) -> Table:
    columns = (GAN, PUBLISHED, DEFENSE_GAN, FGSM_STRONG, PGD_TRAINED, *ATLASES)
    rows = _clean(data, columns)
    rows += [_theirs(measure, 0.3, figures) for measure, figures in WHITE_BOX[data].items()]
    rows.append(Row("BPDA", "ε = 0.3", {}, {DEFENSE_GAN: DEFENSE_GAN_UNDER_BPDA[data]}))
    for radius in RADII:
        measures: dict[str, Sequence[str]] = {cells.FGSM: columns, cells.PGD: columns}
        # From a random start, the far side of the threat is two radii away.
        if 2 * radius > cells.STEPS * cells.STEP_SIZE:
            measures[cells.LONG_PGD] = (GAN, FGSM_STRONG, PGD_TRAINED, *ATLASES)
        rows += [_ours(data, where, measure, linf(radius)) for measure, where in measures.items()]
        rows.append(_ours(data, (GAN, DEFENSE_GAN, *ATLASES), cells.MARGIN_PGD, linf(radius)))
        rows.append(_ours(data, [DEFENSE_GAN], cells.BPDA, linf(radius)))
        rows += [_ours(data, columns, m, linf(radius)) for m in (cells.AUDIT, cells.PROVED)]
    return Table(f"Table {number}: white-box attacks on {_SET_NAMES[data]}", columns, rows)


def _prior() -> Table:
    rows = []
    for data, name in _SET_NAMES.items():
        for label, measure, figure in [
            (f"{name}, with log P", cells.SOLVER_RUN, CLEAN_ACCURACY[data]),
            (f"{name}, without", cells.NO_PRIOR, WITHOUT_PRIOR[data]),
        ]:
            rows.append(_theirs(label, None, [figure]))
            rows.append(Row(label, "", {PUBLISHED: Cell(data, PUBLISHED, measure)}))
    return Table("Table VI: the effect of log P, with no attack", [PUBLISHED], rows)


UNSEEN_THREATS = {MNIST: ("l2:1.58", "linf:0.35"), FASHION: ("l2:1", "linf:0.15")}


def _unseen_threats() -> Table:
    columns, rows = (ATLAS_LINF, PGD_TRAINED), []
    for data, trained in [(MNIST, "linf:0.3"), (FASHION, "linf:0.1")]:
        for threat in (trained, *UNSEEN_THREATS[data]):
            for row in (_ours(data, columns, m, threat) for m in (cells.AUDIT, cells.PROVED)):
                note = " (trained for this)" if threat == trained else ""
                rows.append(
                    Row(f"{_SET_NAMES[data]}, {row.label.lower()}{note}", threat, row.cells)
                )
    return Table("Threats that neither model was trained for", columns, rows)


TABLES = {
    "table-1": _black_box_pgd(),
    "table-2": _black_box_fgsm("II", MNIST),
    "table-3": _black_box_fgsm("III", FASHION),
    "table-4": _white_box("IV", MNIST),
    "table-5": _white_box("V", FASHION),
    "table-6": _prior(),
    "threats": _unseen_threats(),
}
