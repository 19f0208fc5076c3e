"""`preimage compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import preimage


def compare(
    reports: Annotated[
        list[Path],
        Argument(metavar="REPORT...", help="Folders that audit wrote.", show_default=False),
    ],
    form: Annotated[str, Option("--format", help="table, markdown, csv or latex.")] = "table",
    plot: Annotated[
        Path | None, Option("--plot", "-o", help="Draw the results and their curves to this file.")
    ] = None,
) -> None:
    """Rank saved audits of one threat on the same data, with intervals and a paired test."""
    comparison = preimage.compare(reports)
    table = comparison.table(form)
    if plot:
        comparison.plot(plot)
    print(table, end="")
