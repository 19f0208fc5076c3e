"""What every plot shares."""

import warnings
from pathlib import Path

from matplotlib.figure import Figure

from preimage.errors import require
from preimage.runtime.files import PathLike, writing

BLUE, ORANGE, GREEN, GREY = "#1f6fb2", "#d9731a", "#16834a", "#555555"
_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")


def save_figure(figure: Figure, path: PathLike) -> None:
    kind = Path(path).suffix.lower().lstrip(".")
    require(kind in _FORMATS, f"cannot write {path}: end its name in .png, .svg, .pdf or .jpg")
    with writing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format=kind, dpi=130)
