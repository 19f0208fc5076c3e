"""Output in which a user's text stays text."""

import math
import sys
import unicodedata
from collections.abc import Sequence


def plain(text: object) -> str:
    """With control characters spelled out, so that a file name cannot steer the terminal."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in str(text)
    )


def complain(message: str) -> None:
    print(f"preimage: {plain(message)}", file=sys.stderr)


def as_cell(value: object) -> object:
    """A CSV cell that no spreadsheet takes for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{plain(value)}" if is_formula else plain(value) if isinstance(value, str) else value


def percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def rounded_down(radius: float) -> str:
    """A proved radius must not grow by rounding."""
    return f"{math.floor(radius * 1000) / 1000:.3f}"


def print_table(rows: Sequence[Sequence[object]], *, right: bool = False) -> None:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print_row(row, widths, right=right)


def print_row(cells: Sequence[object], widths: Sequence[int], *, right: bool = False) -> None:
    pad = str.rjust if right else str.ljust
    print("  ".join(pad(plain(c), width) for c, width in zip(cells, widths, strict=True)).rstrip())
