"""`preimage evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import preimage
from preimage.cli import options
from preimage.cli.output import percent, print_table

if TYPE_CHECKING:
    from preimage.models.evaluation import Evaluation

_MOST_CLASSES_SHOWN = 20


def evaluate(
    model: options.ModelArgument,
    data: options.Data,
    threat: options.Threat = None,
    as_json: options.Json = False,
    plot: Annotated[
        Path | None,
        typer.Option("--plot", "-o", help="Draw proved accuracy against the radius to this file."),
    ] = None,
    split: options.Split = "test",
    limit: options.Limit = None,
    bits: options.Bits = None,
    seed: options.Seed = 0,
    solver: options.Solver = None,
    steps: options.Steps = None,
    starts: options.Starts = None,
    beta: options.Beta = None,
    device: options.Device = "auto",
) -> None:
    """Measure accuracy, confusion and proved accuracy. Runs no attack."""
    from preimage.runtime.seeds import seeded

    if plot:
        from preimage.reports.figures import check_figure

        check_figure(plot, inputs=[model, data])
    loaded = preimage.load(
        model, device=device, solver=solver, steps=steps, starts=starts, beta=beta
    )
    images = preimage.read(data, split, like=loaded, bits=bits, limit=limit, seed=seed)
    with seeded(seed, "evaluate"):
        result = preimage.evaluate(loaded, images, threat, curve=plot is not None, progress=True)
    if as_json:
        print(json.dumps(result.summary()))
    else:
        _print(result)
    if plot:
        result.plot(plot)


def _print(result: "Evaluation") -> None:
    rows = [("images", f"{result.images:,}"), ("accuracy", percent(result.accuracy))]
    if result.certified_accuracy is not None:
        sure = "" if result.confidence == 1 else f", with confidence {result.confidence} an image"
        proved = f"{percent(result.certified_accuracy)} at {result.threat} (a lower bound{sure})"
        rows.append(("proved accuracy", proved))
    elif result.threat:
        rows.append(("proved accuracy", f"none: this model has no proof for {result.threat}"))
    print_table([*rows, ("unfamiliar", percent(result.unfamiliar))])
    if len(result.classes) > _MOST_CLASSES_SHOWN:
        print("\nThe confusion matrix is too wide to show here; --json has it.")
        return
    print("\nRows are true classes, columns are predictions.")
    counts = zip(result.classes, result.confusion.tolist(), strict=True)
    header = ["", *(name[:7] for name in result.classes)]
    print_table([header, *([name, *row] for name, row in counts)], right=True)
