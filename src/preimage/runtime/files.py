"""Writing a file whole or not at all, never over another's file, and never among the data."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from preimage.errors import Error, first_line, require

PathLike = str | os.PathLike[str]
Recogniser = Callable[[Path], object]
"""Whether a file is preimage's own output of one kind, judged by content. It may raise for no."""


def is_own(path: PathLike, own: Recogniser) -> bool:
    """Whether `path` is a plain file that `own` recognises."""
    try:
        return os.path.isfile(path) and bool(own(Path(path)))
    except Exception:
        # Another's file may hold anything, and each parser fails in its own way.
        return False


def head(path: PathLike, size: int = 4096) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def check_replaceable(path: PathLike, own: Recogniser) -> None:
    """Raise `Error` unless `path` is free, is empty, or holds a file that `own` recognises."""
    require(not os.path.isdir(path), f"cannot write {path}: it is a folder")
    require(
        not os.path.lexists(path) or is_own(path, lambda file: not head(file, 1) or own(file)),
        f"cannot write {path}: a file is there that is not preimage's earlier output of this "
        "kind; move it, or choose another name",
    )


def is_inside(path: PathLike, source: object) -> bool:
    """Whether a reader of the folder `source` would come by `path`. It skips hidden names."""
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(os.path.expanduser(source))):
        return False
    folder, file = Path(source).expanduser(), Path(path)
    # A split or a class may be a link to a folder elsewhere.
    links = [link for pattern in ("*/", "*/*/") for link in folder.glob(pattern)]
    roots = [folder, *(link for link in links if link.is_symlink())]
    pairs = [(Path(os.path.realpath(file.parent), file.name), root.resolve()) for root in roots]
    return any(
        place.is_relative_to(root)
        and not any(name.startswith(".") for name in place.relative_to(root).parts)
        for place, root in pairs
    )


def check_outside(path: PathLike, inputs: Iterable[object]) -> None:
    """Raise `Error` if the file or folder `path` is one of the `inputs`, or lies inside one."""
    for source in inputs:
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            is_same = os.path.exists(path) and os.path.samefile(path, source)
            require(not is_same, f"cannot write {path}: it is an input of this command")
        require(
            not is_inside(path, source),
            f"cannot write {path}: it is inside the data folder {source}, and would be read as "
            "data; choose a place outside it",
        )


def check_writable(
    path: PathLike, inputs: Iterable[object] = (), own: Recogniser | None = None
) -> None:
    """Fail now, rather than after the long job whose result `writing` will put at `path`."""
    check_outside(path, inputs)
    with _draft_beside(Path(path), own) as draft:
        draft.touch()


@contextmanager
def writing(
    path: PathLike, own: Recogniser | None = None, *, durable: bool = True
) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete.

    It replaces only a file that `own` recognises. Leave that out only for a name that no user
    chooses, such as a digest. If `durable`, the file reaches the disk first, so that not even a
    power cut leaves half of it.
    """
    with _draft_beside(Path(path), own) as draft:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)


def remove_own(folder: Path, pattern: str, own: Recogniser) -> None:
    """Delete the files that match and that `own` recognises, and the folder if that empties it."""
    drafts = folder.glob(f".{'[0-9a-f]' * 32}.part")
    with suppress(OSError):
        for path in [*drafts, *(path for path in folder.glob(pattern) if is_own(path, own))]:
            path.unlink()
        folder.rmdir()


@contextmanager
def _draft_beside(path: Path, own: Recogniser | None) -> Iterator[Path]:
    check_replaceable(path, own or Path.is_file)
    draft = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {first_line(error)}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
