"""`preimage classify`."""

import csv
import json
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import preimage
from preimage.cli import options
from preimage.cli.output import as_cell, complain, print_row, rounded_down
from preimage.errors import require
from preimage.models.catalogue import sample_folder

if TYPE_CHECKING:
    from preimage.models.classification import Prediction


def classify(
    paths: Annotated[
        list[str] | None, typer.Argument(help="Image files and folders. None: the bundled samples.")
    ] = None,
    model: options.Model = "mnist",
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    norm: Annotated[
        str | None,
        typer.Option(
            help="Of the proved radius: l2, linf, l1, l0 or patch. Default: the model's own."
        ),
    ] = None,
    prove: Annotated[bool, typer.Option(help="Find each image's proved radius.")] = True,
    bits: options.Bits = None,
    solver: options.Solver = None,
    steps: options.Steps = None,
    starts: options.Starts = None,
    beta: options.Beta = None,
    device: options.Device = "auto",
) -> None:
    """Label images, each with its runner-up and proved radius."""
    require(not (as_json and as_csv), "choose one of --json and --csv")
    loaded = preimage.load(
        model, device=device, solver=solver, steps=steps, starts=starts, beta=beta
    )
    samples = sample_folder("fashion-mnist" if "Sneaker" in loaded.classes else "mnist")
    show = _json_line if as_json else _csv_writer() if as_csv else _table_writer(loaded.classes)
    has_failed = False
    found = preimage.classify_each(loaded, paths or samples, norm=norm, prove=prove, bits=bits)
    for prediction in found:
        if prediction.error:
            has_failed = True
            complain(prediction.error)
        if not (paths or as_json or as_csv):
            prediction = replace(
                prediction, path=Path(prediction.path).relative_to(samples.parent).as_posix()
            )
        show(prediction)
    if has_failed:
        raise typer.Exit(2)


def _json_line(prediction: "Prediction") -> None:
    print(json.dumps(vars(prediction)))


def _csv_writer() -> Callable[["Prediction"], None]:
    from preimage.models.classification import Prediction

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(field.name for field in fields(Prediction))
    return lambda prediction: writer.writerow(map(as_cell, vars(prediction).values()))


def _table_writer(classes: list[str]) -> Callable[["Prediction"], None]:
    # The path comes last, so that rows line up without waiting for the longest.
    longest = min(30, max(map(len, classes)))
    widths = [max(5, longest), max(9, longest), 9, 0]
    has_header = False

    def show(prediction: "Prediction") -> None:
        nonlocal has_header
        if prediction.error:
            return
        if not has_header:
            has_header = True
            norm = prediction.norm
            third = f"proved {preimage.Threat.kind(norm).label}" if norm else "loss"
            if prediction.confidence not in (None, 1):
                print(f"Each proof holds with confidence {prediction.confidence}.")
            print_row(["label", "runner-up", third, "image"], widths)
        notes = ["unfamiliar"] if prediction.unfamiliar else []
        if prediction.radius is not None:
            figure = rounded_down(prediction.radius)
        else:
            figure = "none" if prediction.norm else f"{prediction.loss:.2f}"
        if prediction.prepared_radius is not None and not prediction.radius:
            notes.append(f"prepared image only: {rounded_down(prediction.prepared_radius)}")
        path = prediction.path + "".join(f"  ({note})" for note in notes)
        print_row([prediction.label, prediction.runner_up, figure, path], widths)

    return show
