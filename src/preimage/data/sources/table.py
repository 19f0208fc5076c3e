"""A CSV file with one row an image: a label, and one column a pixel."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preimage.data.limits import check_file_size, check_size
from preimage.errors import Error, first_line, require

Row = tuple[int, list[str]]
"""A line number, and its cells."""

_LABEL_NAMES = frozenset("label labels class target y digit category character".split())
_INDEX_NAMES = frozenset(["", "id", "index", "unnamed: 0"])
_NUMBER = re.compile(r"\s*[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?\s*")
_HEAD_LINES, _ROWS_AT_ONCE = 30, 50


def read_table(
    path: Path, shape: tuple[int, int, int] | None
) -> tuple[NDArray[np.float32], list[str]]:
    """Images `[N, C, H, W]` on the file's own scale, and labels. `shape` is tried first."""
    try:
        check_file_size(path)
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = list(islice(file, _HEAD_LINES))
            delimiter = max(";\t|,", key=lambda mark: _columns(head, mark))
            reader = csv.reader(chain(head, file), delimiter=delimiter, skipinitialspace=True)
            rows = ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
            pixels, labels = _parse(rows, path)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (OSError, csv.Error) as error:
        raise Error(f"cannot read {path}: {first_line(error)}") from error
    return _as_images(pixels, shape, path), labels


def _columns(lines: list[str], delimiter: str) -> int:
    # Decimal commas are never more than the delimiters, and lose a tie to them.
    return max((line.count(delimiter) for line in lines), default=0) + (delimiter != ",")


def _filled(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.strip()]


def _parse(rows: Iterator[Row], path: Path) -> tuple[NDArray[np.float32], list[str]]:
    head = list(islice(rows, 2000))
    widest = max((len(_filled(cells)) for _, cells in head[:_HEAD_LINES]), default=0)
    require(widest > 2, f"{path} has no row with a label and pixels")
    while len(_filled(head[0][1])) <= widest // 2:  # A title above the table.
        head.pop(0)
    header = [cell.strip().lower() for cell in head[0][1]]
    has_header = _is_header(header)
    body = head[1:] if has_header else head
    require(body, f"{path} holds no images")
    used = sorted({column for _, cells in head[:_HEAD_LINES] for column in _filled(cells)})
    columns = list(range(used[0], used[-1] + 1))
    if has_header and header[columns[0]] in _INDEX_NAMES:
        columns.pop(0)
    named = [c for c in columns if has_header and c < len(header) and header[c] in _LABEL_NAMES]
    require(len(named) < 2, f"{path} has several label columns; preimage takes one class an image")
    label = named[0] if named else _find_label(body, columns[0], columns[-1], path)

    end, others = columns[-1] + 1, [column for column in columns if column != label]
    require(len(others) > 1, f"{path} has no row with a label and pixels")
    pixels_of = itemgetter(*(_numbered(header, others) if has_header else others))
    images, labels, waiting = [], [], {}
    for line, cells in chain(body, rows):
        if len(cells) < end or any(map(str.strip, cells[end:])):
            raise Error(f"{path}, line {line}: expected {end} columns, found {len(cells)}")
        require(cells[label].strip(), f"{path}, line {line}: the label is empty")
        waiting[line] = pixels_of(cells)
        labels.append(re.sub(r"^([0-9]+)[.,]0+$", r"\1", cells[label].strip()))
        if len(waiting) == _ROWS_AT_ONCE:
            check_size((len(labels), len(columns)), path)
            images.append(_numbers(waiting, path))
            waiting = {}
    images += [_numbers(waiting, path)] if waiting else []
    return np.concatenate(images), [_whole_number(name) for name in labels]


def _numbered(header: list[str], columns: list[int]) -> list[int]:
    """Where nearly all names run pixel0, pixel1, ...: those columns alone, in that order."""
    names = {
        c: re.fullmatch(r"([^0-9]*)([0-9]{1,9})", header[c]) for c in columns if c < len(header)
    }
    for prefix, count in Counter(name[1] for name in names.values() if name).most_common(1):
        if count > 0.8 * len(columns):
            numbers = {c: int(name[2]) for c, name in names.items() if name and name[1] == prefix}
            return sorted(numbers, key=numbers.__getitem__)
    return columns


def _whole_number(label: str) -> str:
    """`np.savetxt` writes the label 7 as 7.000000000000000000e+00."""
    is_scientific = re.fullmatch(r"[0-9]\.[0-9]+[eE]\+0?[0-9]", label)
    return str(int(float(label))) if is_scientific and float(label).is_integer() else label


def _is_header(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    numbers = [cell for cell in filled if _NUMBER.fullmatch(cell)]
    # pandas names columns 0, 1, 2, ... when it has nothing better.
    counts_up = any(numbers == [str(i + start) for i in range(len(numbers))] for start in (0, 1))
    return len(numbers) <= len(filled) / 2 or counts_up


def _find_label(body: list[Row], first: int, last: int, path: Path) -> int:
    """The first or the last column, whichever alone looks like classes rather than a pixel."""
    counts = {
        column: Counter(cells[column].strip() for _, cells in body if column < len(cells))
        for column in (first, last)
    }

    def is_text(values: Counter[str]) -> bool:
        return sum(n for v, n in values.items() if v and not _NUMBER.fullmatch(v)) > len(body) / 2

    def is_varied(values: Counter[str]) -> bool:
        if not values or not all(_NUMBER.fullmatch(value) for value in values):
            return False
        numbers = [float(value.replace(",", ".")) for value in values]
        is_compact = (
            max(numbers) - min(numbers) < max(10, 1.5 * len(numbers)) and len(numbers) < 100
        )
        is_whole = all(number.is_integer() for number in numbers)
        return is_whole and is_compact and max(values.values()) <= 0.8 * len(body)

    for fits in (is_text, is_varied):
        if len(found := [column for column in counts if fits(counts[column])]) == 1:
            return found[0]
    raise Error(
        f"cannot tell which column of {path} is the label: add a header that names it label"
    )


def _numbers(rows: Mapping[int, Sequence[str]], path: Path) -> NDArray[np.float32]:
    """The pixels of the `rows`, which are keyed by their line."""
    lines = ["\x1f".join(cells).replace(",", ".") for cells in rows.values()]
    try:
        return np.loadtxt(lines, np.float32, None, "\x1f", ndmin=2)
    except ValueError as error:
        for line, cells in rows.items():
            for cell in cells:
                if not _NUMBER.fullmatch(cell):
                    raise Error(
                        f"{path}, line {line}: {cell[:30]!r} is not a pixel value"
                    ) from None
        raise Error(f"cannot read {path}: {first_line(error)}") from error


def _as_images(
    pixels: NDArray[np.float32], shape: tuple[int, int, int] | None, path: Path
) -> NDArray[np.float32]:
    values = pixels.shape[1]
    sides = [(math.isqrt(values // channels),) * 2 for channels in (1, 3)]
    shapes = [(c, *size) for size in ([shape[1:]] if shape else []) + sides for c in (1, 3)]
    fitting = [candidate for candidate in shapes if math.prod(candidate) == values]
    require(
        fitting, f"{path} has {values} pixel columns, which make no square image: give its size"
    )
    channels, height, width = fitting[0]
    # Colours come plane by plane or pixel by pixel. The right reading has the smoother pictures.
    planes = pixels.reshape(-1, channels, height, width)
    mixed = pixels.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    return min(
        planes, mixed, key=lambda x: sum(np.abs(np.diff(x[:200], axis=a)).sum() for a in (2, 3))
    )
