"""The rows of a CSV file, as spreadsheets and scripts save it."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from preimage.data.class_names import class_name
from preimage.errors import Error, first_line, require

Row = tuple[int, list[str]]
"""A line number, and its cells."""

SUFFIXES = (".csv", ".tsv", ".txt")
LABEL_NAMES = frozenset("label labels class target y digit category character".split())
INDEX_NAMES = frozenset(["", "id", "index", "unnamed: 0"])
NUMBER = re.compile(r"\s*[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?\s*", re.ASCII)
HEAD_LINES = 30
_MISSING = re.compile(r"nan|NaN|-?inf|n/a|#?N/A|NULL|<NA>|#[A-Z/0]+[!?]")


@contextmanager
def csv_rows(path: Path) -> Iterator[Iterator[Row]]:
    """The rows that are not empty, from the first that is not a title."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, HEAD_LINES))
            delimiter = max(";\t|,", key=lambda mark: _columns(lines, mark))
            reader = csv.reader(chain(lines, file), delimiter=delimiter, skipinitialspace=True)
            rows = ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
            head = list(islice(rows, HEAD_LINES))
            require(head, f"{path} holds no images")
            widest = max(len(filled(cells)) for _, cells in head)
            while len(filled(head[0][1])) <= widest // 2:
                head.pop(0)
            yield chain(head, rows)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (OSError, csv.Error) as error:
        raise Error(f"cannot read {path}: {first_line(error)}") from error


def _columns(lines: list[str], delimiter: str) -> float:
    # Decimal commas are never more than the delimiters, and lose a tie to them.
    counts = sorted(count for line in lines if (count := line.count(delimiter)))
    is_usual = 2 * len(counts) >= sum(map(bool, map(str.strip, lines))) - 4
    return counts[len(counts) // 2] + (delimiter != ",") / 2 if counts and is_usual else 0


def filled(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.strip()]


def label_in(row: Row, columns: Sequence[int], names: Sequence[str], path: Path) -> str:
    """The label in the only one of `columns`, or the name of the one-hot column that is set."""
    line, cells = row
    values = [_whole_number(cells[c].strip()) if c < len(cells) else "" for c in columns]
    if len(values) == 1:
        require(values[0], f"{path}, line {line}: the label is empty")
        if _MISSING.fullmatch(values[0]):
            raise Error(f"{path}, line {line}: the label {values[0]} marks a missing value")
        return values[0]
    flags = [{"1": 1, "true": 1, "0": 0, "false": 0}.get(value.lower(), 2) for value in values]
    require(
        sum(flags) == 1,
        f"{path}, line {line}: its several label columns are not one-hot; "
        "preimage takes one class an image, from a column named label",
    )
    return names[flags.index(1)]


def check_spellings(labels: Sequence[str], path: Path) -> None:
    """Refuse `cat` beside `Cat`, which may be one class or two. Single letters may differ so."""
    seen: dict[str, str] = {}
    for label in sorted({class_name(label) for label in set(labels)}):
        key = " ".join(unicodedata.normalize("NFKC", label).casefold().removesuffix(".").split())
        if len(key) > 1 and (other := seen.setdefault(key, label)) != label:
            raise Error(
                f"{path} has the labels {other!r} and {label!r}: spell them alike if they are one "
                "class, or rename one"
            )


def _whole_number(label: str) -> str:
    """A spreadsheet writes the label 7 as 7,00, and `np.savetxt` as 7.000000000000000000e+00."""
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]", label) and float(label).is_integer():
        return str(int(float(label)))
    label = unicodedata.normalize("NFKC", label) if label.isdecimal() else label
    return re.sub(r"^([0-9]+)[.,]0+$", r"\1", label)
