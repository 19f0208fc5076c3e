"""A table for the terminal, Markdown, CSV or LaTeX, in which a user's text stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence

Rows = Sequence[Sequence[object]]
"""The first is the header."""

_LATEX = {sign: rf"\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break, LaTeX would read these as its arguments.
    "[": "{[}",
    "*": "{*}",
    "–": "--",
}


def plain(text: object) -> str:
    """With control characters spelled out, so that a file name cannot steer the terminal."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1]
        for c in str(text)
    )


def as_cell(value: object) -> object:
    """A CSV cell that no spreadsheet takes for a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{plain(value)}" if is_formula else plain(value) if isinstance(value, str) else value


def as_text(rows: Rows, *, right: bool = False) -> str:
    cells, pad = [[plain(cell) for cell in row] for row in rows], str.rjust if right else str.ljust
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(pad, row, widths)).rstrip() + "\n" for row in cells)


def as_csv(rows: Rows) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(as_cell, row) for row in rows)
    return buffer.getvalue()


def markdown_text(text: object) -> str:
    return re.sub(r"[\\`*_\[\]|~$&]", r"\\\g<0>", plain(text)).replace("<", "&lt;")


def as_markdown(rows: Rows) -> str:
    header, *body = ([markdown_text(cell) for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def latex_text(text: object) -> str:
    return plain(text).translate(str.maketrans(_LATEX))


def as_latex(rows: Rows) -> str:
    """A `tabular` that needs no package."""
    header, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in rows)
    start, rule = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\hline"
    return "\n".join([start, rule, header, rule, *body, rule, r"\end{tabular}", ""])
