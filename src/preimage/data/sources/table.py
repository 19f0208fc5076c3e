"""A CSV file with one row an image: a label, and one column a pixel."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preimage.data.limits import MAX_LABELS, check_file_size, check_size
from preimage.data.sources.arrays import Array, LabelledImages
from preimage.data.sources.csv_rows import (
    HEAD_LINES,
    INDEX_NAMES,
    LABEL_NAMES,
    NUMBER,
    Row,
    check_spellings,
    csv_rows,
    filled,
    label_in,
)
from preimage.errors import Error, first_line, require

_ONE_HOT = re.compile(r"(?:label|class|target|y)[_ ]?([0-9]+|(?<=[_ ]).+)", re.IGNORECASE)
_LABEL_ROWS, _ROWS_AT_ONCE = 2000, 50


def read_table(path: Path, is_sampled: bool) -> LabelledImages:
    """For a sample, the file is read twice: for its labels, then for the chosen rows' pixels."""
    if is_sampled:
        labels = _parse(path, ())[1]
        return LabelledImages(path, labels, len(labels), lambda rows: _parse(path, set(rows))[0])
    check_file_size(path)
    pixels, labels = _parse(path, None)
    return LabelledImages(path, labels, len(labels), lambda _: pixels)


def _parse(path: Path, wanted: Container[int] | None) -> tuple[Array, list[str]]:
    """The pixels of the `wanted` rows, or of all, on the file's own scale; and every label."""
    with csv_rows(path) as rows:
        head = list(islice(rows, _LABEL_ROWS))
        header = [cell.strip() for cell in head[0][1]] if _is_header(head[0][1]) else []
        body = head[1:] if header else head
        require(body, f"{path} holds no images")
        used = sorted({column for _, cells in head[:HEAD_LINES] for column in filled(cells)})
        columns, end = list(range(used[0], used[-1] + 1)), used[-1] + 1
        if header and header[columns[0]].lower() in INDEX_NAMES:
            columns.pop(0)
        named, classes = _label_columns(header, path)
        named = named or [_find_label(body, columns[0], columns[-1], path)]
        others = _numbered(header, [column for column in columns if column not in named])
        require(len(others) > 1, f"{path} has no row with a label and pixels")

        pixels_of, images, waiting = itemgetter(*others), [np.empty((0, len(others)), "f4")], {}
        labels: list[str] = []
        for line, cells in chain(body, rows):
            if len(cells) < end or any(map(str.strip, cells[end:])):
                raise Error(f"{path}, line {line}: expected {end} columns, found {len(cells)}")
            if wanted is None or len(labels) in wanted:
                waiting[line] = pixels_of(cells)
            labels.append(label_in((line, cells), named, classes, path))
            check_size((len(labels),), path, MAX_LABELS)
            if len(waiting) == _ROWS_AT_ONCE:
                check_size((len(images) * _ROWS_AT_ONCE, len(others)), path)
                images.append(_numbers(waiting, path))
                waiting = {}
    check_spellings(labels, path)
    return np.concatenate(images + ([_numbers(waiting, path)] if waiting else [])), labels


def _label_columns(header: list[str], path: Path) -> tuple[list[int], list[str]]:
    """The column that is named as the label; or one-hot columns, and the class of each."""
    named = [column for column, title in enumerate(header) if title.lower() in LABEL_NAMES]
    require(len(named) < 2, f"{path} has several label columns; preimage takes one class an image")
    hot = {c: match[1] for c, title in enumerate(header) if (match := _ONE_HOT.fullmatch(title))}
    return (named, []) if named or len(hot) < 2 else (list(hot), list(hot.values()))


def _numbered(header: list[str], columns: list[int]) -> list[int]:
    """Where nearly all names run pixel0, pixel1, ...: those columns alone, in that order."""
    names = {
        c: re.fullmatch(r"([^0-9]*)([0-9]{1,9})", header[c].lower())
        for c in columns
        if c < len(header)
    }
    for prefix, count in Counter(name[1] for name in names.values() if name).most_common(1):
        if count > 0.8 * len(columns):
            numbers = {c: int(name[2]) for c, name in names.items() if name and name[1] == prefix}
            return sorted(numbers, key=numbers.__getitem__)
    return columns


def _is_header(cells: list[str]) -> bool:
    titles = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in titles if NUMBER.fullmatch(cell)]
    # pandas names columns 0, 1, 2, ... when it has nothing better.
    counts_up = any(numbers == [str(i + start) for i in range(len(numbers))] for start in (0, 1))
    return len(numbers) <= len(titles) / 2 or counts_up


def _find_label(body: list[Row], first: int, last: int, path: Path) -> int:
    """The first or the last column, whichever alone looks like classes rather than a pixel."""
    counts = {
        column: Counter(cells[column].strip() for _, cells in body if column < len(cells))
        for column in (first, last)
    }

    def is_text(values: Counter[str]) -> bool:
        return sum(n for v, n in values.items() if v and not NUMBER.fullmatch(v)) > len(body) / 2

    def is_varied(values: Counter[str]) -> bool:
        if not values or not all(NUMBER.fullmatch(value) for value in values):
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
                if not NUMBER.fullmatch(cell):
                    raise Error(
                        f"{path}, line {line}: {cell[:30]!r} is not a pixel value"
                    ) from None
        raise Error(f"cannot read {path}: {first_line(error)}") from error
