"""`preimage reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from preimage.cli import options
from preimage.errors import require

TABLES = ("obfuscated-gradients",)


def reproduce(
    tables: Annotated[list[str] | None, Argument(help=f"{', '.join(TABLES)}. None: all.")] = None,
    output: Annotated[
        Path, Option("--output", "-o", help="A folder. Run again with it, a stopped run goes on.")
    ] = Path("reproduction"),
    data: Annotated[str, Option(help="A named set, or data with train and test parts.")] = "mnist",
    threat: options.Threat = None,
    defence: Annotated[list[str] | None, Option(help="Only this row; may be repeated.")] = None,
    limit: Annotated[int, Option(help="Test images in each row.")] = 500,
    effort: Annotated[str, Option(help="Of the audits: quick, standard or thorough.")] = "standard",
    seed: options.Seed = 0,
) -> None:
    """Make the table of defences under plain, hand-chosen and automatic attacks."""
    for table in tables or ():
        require(table in TABLES, f"unknown table {table!r}: use {', '.join(TABLES)}")
    from preimage.paper import obfuscated_gradients

    settings = {"defences": defence, "limit": limit, "effort": effort, "seed": seed}
    print(obfuscated_gradients.reproduce(output, data, threat, **settings), end="")  # type: ignore[arg-type]
