"""Arguments and options that several commands share."""

import re
from typing import Annotated, Any

from typer import Argument, Option

from preimage.errors import Error

_MODEL_HELP = "A bundled name (see `preimage models`) or a model file."
_THREAT_HELP = "A norm and a radius on pixels in [0, 1]: l2:1.58, linf:0.3 or linf:8/255."

ModelArgument = Annotated[str, Argument(help=_MODEL_HELP, show_default=False)]
Model = Annotated[str, Option("--model", "-m", metavar="NAME|FILE", help=_MODEL_HELP)]
Data = Annotated[
    str,
    Argument(
        help="mnist, fashion-mnist, a folder with a subfolder for each class, "
        "or an IDX, .npz, .npy or CSV file.",
        show_default=False,
    ),
]
Threat = Annotated[str | None, Option(metavar="NORM:RADIUS", help=_THREAT_HELP)]
Split = Annotated[str, Option(help="Which part of the data, if it has parts: train, val or test.")]
Limit = Annotated[int | None, Option(help="Use a seeded, stratified sample of this many images.")]
Seed = Annotated[int, Option(help="Seeds every random choice.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, ..., or auto: CUDA if it is there.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Solver = Annotated[str | None, Option(help="For a GAN model: fast (the default) or paper.")]
Steps = Annotated[int | None, Option(help="For a GAN model: the solver's steps, the paper's T.")]
Starts = Annotated[int | None, Option(help="For a GAN model: starts a class, the paper's N.")]
Beta = Annotated[float | None, Option(help="For a GAN model: the paper's β (default 0.5).")]
Workers = Annotated[
    int | None, Option(help="Start this many processes. Needs the [cluster] extra.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this dask.distributed cluster.")
]
Classes = Annotated[str | None, Option(help="The classes in score order, as for audit.")]
Size = Annotated[str | None, Option(metavar="HxW", help="Resize the images to this.")]
Bits = Annotated[
    int | None, Option(help="How many bits 16-bit images use, if their metadata does not say.")
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Subtract this from the pixels for the model.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Then divide them by this.")]


def parse_numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise Error(f"cannot read {text!r}: write it as 0.485,0.456,0.406") from None


def parse_pair(text: str | None, kind: type, example: str) -> Any:
    if text is None:
        return None
    try:
        parts = re.split("[x×:,]", text)
        first, second = map(kind, parts * 2 if len(parts) == 1 else parts)
    except ValueError:
        raise Error(f"cannot read {text!r}: write it as in {example}") from None
    return first, second


def parse_duration(text: str | None) -> float | None:
    """Seconds, from `90`, `90s`, `10m` or `1.5h`."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|m|min|h|)", text.strip())):
        raise Error(f"cannot read the time {text!r}: write it as 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def parse_size(text: str | None) -> Any:
    return parse_pair(text, int, "--size 32x48")
