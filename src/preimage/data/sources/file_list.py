"""A CSV file with one row an image: the name of its file, and a label."""

import os
from collections import defaultdict
from itertools import islice
from pathlib import Path

from preimage.data.class_names import class_name
from preimage.data.limits import MAX_LABELS, check_file_size, check_size
from preimage.data.pictures.decoder import SUFFIXES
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
from preimage.data.sources.folders import images_in
from preimage.data.sources.splits import SPLIT_NAMES, choose, split_in, words
from preimage.errors import require

_FILE_WORDS = frozenset("file filename filepath fname path image img".split())
_SPLIT_COLUMNS = frozenset("split set subset partition usage".split())
_FEWEST_PIXELS = 16


def is_file_list(path: Path) -> bool:
    """As opposed to a table of pixels, which may have a column of file names too."""
    with csv_rows(path) as rows:
        head = [cells for _, cells in islice(rows, HEAD_LINES)]
    widest = max(head[1:] or head, key=lambda cells: len(filled(cells)))
    numbers = [float(cell.replace(",", ".")) for cell in widest if NUMBER.fullmatch(cell)]
    has_names = any(map(_is_image, widest)) or any(map(_is_file_column, head[0]))
    is_pixels = len(numbers) >= _FEWEST_PIXELS and not set(numbers[1:]) <= {0, 1}
    return len(filled(widest)) <= 3 or (has_names and not is_pixels)


def listed_files(path: Path, split: str) -> tuple[list[str], list[str]]:
    """The images that the file lists for `split`, and the class of each."""
    check_file_size(path)
    with csv_rows(path) as rows:
        body = list(islice(rows, MAX_LABELS + 1))
    check_size((len(body),), path, MAX_LABELS)
    titles = [] if any(map(_is_image, body[0][1])) else [c.strip() for c in body.pop(0)[1]]
    require(body, f"{path} holds no images")
    header = dict(enumerate(title.lower() for title in titles))
    file = _file_column(header, body, path)
    others = sorted({c for _, cells in body[:HEAD_LINES] for c in filled(cells)} - {file})
    labels = [c for c in others if header.get(c) in LABEL_NAMES] or [
        c for c in others if header.get(c) not in INDEX_NAMES | _SPLIT_COLUMNS
    ]
    require(labels, f"{path} has no labels")
    require(
        len(labels) == 1 or len(titles) > labels[-1],
        f"cannot tell which column of {path} is the label: add a header that names it label",
    )
    for line, cells in body:
        require(_cell(cells, file), f"{path}, line {line}: the file's name is empty")
        require(
            filled(cells)[-1] < max(len(titles), len(body[0][1])),
            f"{path}, line {line} has more columns than the first",
        )
    for column in [c for c in others if header.get(c) in _SPLIT_COLUMNS][:1]:
        parts = [SPLIT_NAMES.get(_cell(cells, column).lower()) for _, cells in body]
        wanted = choose({part: part for part in parts}.items(), split, path)
        body = [row for row, part in zip(body, parts, strict=True) if part == wanted]

    classes = [titles[c] for c in labels] if len(labels) > 1 else []
    found: dict[str, str] = {}
    for row, image in zip(body, _located(body, file, path), strict=True):
        label = label_in(row, labels, classes, path)
        require(
            found.setdefault(image, label) == label,
            f"{path}, line {row[0]}: {image} has several labels; preimage takes one class an image",
        )
    check_spellings(list(found.values()), path)
    return list(found), list(found.values())


def _cell(cells: list[str], column: int) -> str:
    return cells[column].strip() if column < len(cells) else ""


def _is_image(name: str) -> bool:
    return os.path.splitext(name.strip())[1].lower() in SUFFIXES


def _is_file_column(title: str) -> bool:
    return not _FILE_WORDS.isdisjoint(words(title))


def _file_column(header: dict[int, str], body: list[Row], path: Path) -> int:
    with_suffix = [column for column, cell in enumerate(body[0][1]) if _is_image(cell)]
    titled = [column for column, title in header.items() if _is_file_column(title)]
    found = with_suffix or titled or [c for c, title in header.items() if title in ("id", "name")]
    if len(found) > 1:
        found = [column for column in found if column in titled] or found
    require(found, f"{path} has no row with a label and pixels, and no column of file names")
    require(len(found) == 1, f"{path} has several columns of file names: keep one")
    return found[0]


def _located(body: list[Row], column: int, path: Path) -> list[str]:
    """A name is a path from the CSV's folder, or the end of one, with or without its suffix."""
    names = [cells[column].strip().replace("\\", "/").removeprefix("./") for _, cells in body]
    if all(os.path.isfile(path.parent / name) for name in names):
        return [str(path.parent / name) for name in names]
    by_name = defaultdict(list)
    for image in images_in(str(path.parent)):
        whole = class_name(Path(image).absolute().as_posix())
        for form in {whole, os.path.splitext(whole)[0]}:
            by_name[os.path.basename(form)].append((form, image))
    fitting = [
        [image for form, image in by_name[os.path.basename(name)] if form.endswith(f"/{name}")]
        for name in map(class_name, names)
    ]
    # `0.png` may be in `train_images` and in `test_images`. The CSV's own name then decides.
    own, start = split_in(path.stem), len(os.path.join(path.parent, ""))
    narrowed = [
        [image for image in images if split_in(os.path.dirname(image[start:])) == own]
        for images in fitting
    ]
    if own and 2 * sum(map(bool, narrowed)) > len(names):
        fitting = narrowed
    for (line, _), name, images in zip(body, names, fitting, strict=True):
        require(images, f"{path}, line {line}: found no image {name} in {path.parent}")
        require(
            len(images) == 1,
            f"{path}, line {line}: {name} could be {' or '.join(images[:2])}; write its folder too",
        )
    return [images[0] for images in fitting]
