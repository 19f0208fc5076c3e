"""What every plot shares."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image, ImageColor

from preimage.errors import require
from preimage.runtime.file_kinds import PICTURE_MARK
from preimage.runtime.files import PathLike, check_writable, head, writing

BLUE, ORANGE, GREEN, GREY = "#1f6fb2", "#d9731a", "#16834a", "#555555"
_DPI = 130
_LARGEST_FILE = 50_000_000
_MARKS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": PICTURE_MARK}},
    **{kind: {"metadata": {"Creator": PICTURE_MARK}} for kind in ("svg", "pdf")},
    **{kind: {"pil_kwargs": {"comment": PICTURE_MARK}} for kind in ("jpg", "jpeg")},
    "webp": {"pil_kwargs": {"xmp": PICTURE_MARK.encode()}},
}


def is_figure(path: Path) -> bool:
    """By the mark; or, as version 0.1 drew them, by Matplotlib's name beside our own colours."""
    content = head(path, _LARGEST_FILE)
    if PICTURE_MARK.encode() in content:
        return True
    if b"Matplotlib version" not in content[:200]:
        is_svg = b"<dc:title>Matplotlib v" in content[:2000]
        return is_svg and any(colour.encode() in content for colour in (BLUE, GREEN))
    with Image.open(path) as picture:
        colours = {colour for _, colour in picture.convert("RGB").getcolors(2**20) or ()}
        has_ours = any(ImageColor.getrgb(colour) in colours for colour in (BLUE, GREEN))
        return has_ours and round(picture.info["dpi"][0]) == _DPI


def check_figure(path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Fail now if `save_figure` would, or if the figure would land among the `inputs`."""
    _format(path)
    check_writable(path, inputs, is_figure)


def save_figure(figure: Figure, path: PathLike) -> None:
    kind = _format(path)
    with writing(path, is_figure) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format=kind, dpi=_DPI, **_MARKS[kind])


def _format(path: PathLike) -> str:
    kind = Path(path).suffix.lower().lstrip(".")
    require(kind in _MARKS, f"cannot write {path}: end its name in .png, .svg, .pdf or .jpg")
    return kind
