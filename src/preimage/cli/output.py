"""Output in which a user's text stays text."""

import math
import sys
from collections.abc import Sequence

from preimage.reports.tables import as_cell as as_cell
from preimage.reports.tables import as_text
from preimage.reports.tables import plain as plain


def complain(message: str) -> None:
    print(f"preimage: {plain(message)}", file=sys.stderr)


def percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def rounded_down(radius: float) -> str:
    """A proved radius must not grow by rounding."""
    return f"{math.floor(radius * 1000) / 1000:.3f}"


def print_table(rows: Sequence[Sequence[object]], *, right: bool = False) -> None:
    print(as_text(rows, right=right), end="")


def print_row(cells: Sequence[object], widths: Sequence[int], *, right: bool = False) -> None:
    pad = str.rjust if right else str.ljust
    print("  ".join(pad(plain(c), width) for c, width in zip(cells, widths, strict=True)).rstrip())
