"""The `preimage` command. Each subcommand imports PyTorch only once it runs."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

import preimage
from preimage.cli import (
    audit,
    classify,
    compare,
    evaluate,
    explain,
    export,
    harden,
    models,
    reproduce,
    smooth,
    train,
)
from preimage.cli.output import complain

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    classify.classify,
    explain.explain,
    train.train,
    evaluate.evaluate,
    audit.audit,
    compare.compare,
    harden.harden,
    smooth.smooth,
    reproduce.reproduce,
    export.export,
    models.models,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"preimage {preimage.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Image classification that survives adversarial input, and the means to prove it."""


def main() -> None:
    # PyTorch's import makes a million lasting objects. Searching them for garbage again and again,
    # and once more at exit, is a fifth of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        try:
            app(prog_name="preimage")
        finally:
            sys.stdout.flush()
    except preimage.Error as error:
        complain(str(error))
        sys.exit(2)
    except BrokenPipeError:
        # The reader has gone, as `head` does. This keeps Python's last flush quiet too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        complain(str(error))
        sys.exit(2)
