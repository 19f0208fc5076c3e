"""`preimage export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import preimage
from preimage.cli import options
from preimage.cli.output import plain


def export(
    model: options.ModelArgument,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
) -> None:
    """Write an atlas model as ONNX, with its classes, threshold and preparation."""
    preimage.export(model, output)
    print(plain(f"Wrote {output}"))
