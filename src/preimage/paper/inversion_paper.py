"""`reproduce`: the tables and figures of the inversion paper."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

import torch

from preimage.data.reader import read
from preimage.errors import require
from preimage.paper import claims, columns, results
from preimage.paper.cells import Cell
from preimage.paper.experiment import Experiment
from preimage.paper.figures import PLOTS, Measured
from preimage.paper.markdown import OPENING, write_up
from preimage.paper.scale import Scale
from preimage.paper.tables import FASHION, MNIST, TABLES
from preimage.reports.figures import check_figure, save_figure
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.shards.result_store import ResultStore
from preimage.shards.runner import Runner, Where

TARGETS = (*(f"table-{n}" for n in range(1, 7)), *PLOTS, "threats")
SUBSTITUTE_ROUNDS = 6
_NUMERALS = ("i", "ii", "iii", "iv", "v", "vi")


def reproduce(
    folder: PathLike,
    targets: Sequence[str] = (),
    *,
    scale: Scale = Scale(),
    seed: int = 0,
    device: str | torch.device = "cpu",
    where: Where = Where(),
) -> str:
    """Write `reproduction.md`, `reproduction.json` and the figures, and return the Markdown.

    Finished cells are kept in `folder`, so a stopped run goes on.
    """
    folder, chosen = Path(folder), list(dict.fromkeys(map(_target, targets)))
    if not where.scheduler:
        parse_device(device)
    results.check(folder / "reproduction", OPENING)
    plots = {name: folder / f"{name}.png" for name in chosen or TARGETS if name in PLOTS}
    for path in plots.values():
        check_figure(path)
    sets = {name: read(name, "test") for name in (MNIST, FASHION)}
    wanted = [
        cell for name in chosen or TARGETS for cell in _cells_of(name) if scale.includes(cell)
    ]
    with Runner(
        Experiment(sets, seed, device), ResultStore(folder / "cells"), where, progress=True
    ) as runner:
        measured = _measure(runner, list(dict.fromkeys(wanted)), scale)

    for name, path in plots.items():
        save_figure(PLOTS[name].draw(Experiment(sets, seed, "cpu"), measured), path)
    verdicts = claims.verdicts(measured)
    page = write_up(chosen or TARGETS, measured, verdicts, _command(chosen, scale, seed))
    rows = [{**asdict(cell), **values} for cell, values in measured.items()]
    summary = {"scale": asdict(scale), "seed": seed, "claims": verdicts, "cells": rows}
    results.save(folder / "reproduction", OPENING, page, summary)
    return page


def _target(text: str) -> str:
    """`table-4`, also when it is written `table4`, `Table IV` or `IV`."""
    name = text.lower()
    if match := re.fullmatch(r"(table|figure|fig)?[-_ ]?(\d|[iv]+)", name):
        number = _NUMERALS.index(match[2]) + 1 if match[2] in _NUMERALS else match[2]
        name = f"{'figure' if name.startswith('fig') else 'table'}-{number}"
    known = ", ".join([*TARGETS, "obfuscated-gradients"])
    require(name in TARGETS, f"unknown table or figure {text!r}: use {known}")
    return name


def _cells_of(target: str) -> Sequence[Cell]:
    if target in PLOTS:
        return PLOTS[target].cells
    return [cell for row in TABLES[target].rows for cell in row.cells.values()]


def _measure(runner: Runner, wanted: list[Cell], scale: Scale) -> Measured:
    experiment = runner.shared

    @cache
    def fingerprint(data: str, column: str) -> tuple[str, int]:
        return results.fingerprint(
            columns.build(data, column), experiment.test_sets[data]
        ), experiment.seed

    def name_of(cell: Cell, *parts: object) -> str:
        return results.cell_name(fingerprint(cell.data, cell.column), *parts)

    black_box = {c: (c.data, c.attacked, c.substitute) for c in wanted if c.substitute}
    teachers = {
        cell: name_of(Cell(*key[:2]), key, SUBSTITUTE_ROUNDS) for cell, key in black_box.items()
    }
    lessons = {
        teachers[cell]: partial(
            Experiment.train_substitute,
            data=data,
            column=column,
            name=name,
            rounds=SUBSTITUTE_ROUNDS,
        )
        for cell, (data, column, name) in black_box.items()
    }
    trained = dict(runner.run("substitutes", lessons))

    names = {cell: name_of(cell, cell, scale.images(cell), teachers.get(cell)) for cell in wanted}
    tasks = {
        names[cell]: partial(
            Experiment.measure,
            cell=cell,
            images=scale.images(cell),
            substitute=trained[teachers[cell]].tensors if cell in teachers else None,
        )
        for cell in wanted
    }
    finished = dict(runner.run("cells", tasks))
    return {cell: finished[name].values for cell, name in names.items()}


def _command(targets: Sequence[str], scale: Scale, seed: int) -> str:
    options = {
        "--full": scale.full,
        f"--full-within {scale.full_within:g}": scale.full_within,
        f"--cell-seconds {scale.cell_seconds:g}": scale.cell_seconds != Scale.cell_seconds,
        f"--limit {scale.limit}": scale.limit,
        f"--seed {seed}": seed,
    }
    return " ".join(["preimage reproduce", *targets, *(k for k, used in options.items() if used)])
