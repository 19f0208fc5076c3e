"""`preimage explain`."""

from pathlib import Path
from typing import Annotated

import typer

import preimage
from preimage.cli import options
from preimage.cli.output import plain, print_table


def explain(
    image: Annotated[Path, typer.Argument(help="An image file.", show_default=False)],
    model: options.Model = "mnist",
    output: Annotated[Path, typer.Option("--output", "-o", help="The picture to write.")] = Path(
        "explanation.png"
    ),
    solver: options.Solver = None,
    steps: options.Steps = None,
    starts: options.Starts = None,
    beta: options.Beta = None,
    device: options.Device = "auto",
) -> None:
    """Draw each class's closest image over the query, with its loss."""
    from preimage.reports.figures import check_figure

    check_figure(output, inputs=[image, model])
    loaded = preimage.load(
        model, device=device, solver=solver, steps=steps, starts=starts, beta=beta
    )
    result = preimage.explain(loaded, image)
    result.save(output)
    ranked = sorted(zip(result.losses.tolist(), result.classes, strict=True))[:10]
    print_table([("class", "loss"), *((name, f"{loss:.2f}") for loss, name in ranked)])
    note = ", but the image is unfamiliar" if result.unfamiliar else ""
    print(plain(f"The label is {result.label}{note}. Wrote {output}"))
