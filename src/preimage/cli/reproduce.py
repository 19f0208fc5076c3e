"""`preimage reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from preimage.cli import options
from preimage.errors import require

_DEFENCES = "obfuscated-gradients"


def reproduce(
    targets: Annotated[
        list[str] | None,
        Argument(
            help="table-1 to table-6, figure-3 to figure-5, losses, threats; none means all of "
            f"these. {_DEFENCES} is the table of the zoo's defences.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", help="A folder. Run again with it, a stopped run goes on.")
    ] = Path("reproduction"),
    full: Annotated[
        bool, Option("--full", help="The paper's image counts, and audits of the GAN models.")
    ] = False,
    full_within: Annotated[
        float, Option(help="As --full, in the cells that then take under this many seconds.")
    ] = 0,
    cell_seconds: Annotated[
        float | None, Option(help="Give each cell the images that take about this long.")
    ] = None,
    limit: Annotated[int | None, Option(help="The most test images in a cell.")] = None,
    data: Annotated[
        str | None, Option(help="Defences: a named set, or data with train and test parts.")
    ] = None,
    threat: options.Threat = None,
    defence: Annotated[
        list[str] | None, Option(help="Defences: only this row; may be repeated.")
    ] = None,
    effort: Annotated[str | None, Option(help="Defences: quick, standard or thorough.")] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Make the paper's tables and figures, and say which of its claims hold."""
    from preimage.paper import inversion_paper, obfuscated_gradients
    from preimage.paper.scale import Scale
    from preimage.shards.runner import Where

    where, of_the_paper = Where(workers, scheduler), [t for t in targets or () if t != _DEFENCES]
    has_defences = _DEFENCES in (targets or ())
    require(
        has_defences or not (data or threat or defence or effort),
        f"--data, --threat, --defence and --effort belong to the target {_DEFENCES}",
    )
    if of_the_paper or not targets:
        seconds = Scale.cell_seconds if cell_seconds is None else cell_seconds
        scale = Scale(seconds, full, limit, full_within)
        page = inversion_paper.reproduce(
            output, of_the_paper, scale=scale, seed=seed, device=device, where=where
        )
        print(page, end="")
    if has_defences:
        page = obfuscated_gradients.reproduce(
            output,
            data or "mnist",
            threat,
            defences=defence,
            limit=500 if limit is None else limit,
            effort=effort or "standard",
            seed=seed,
            device=device,
            where=where,
        )
        print(page, end="")
