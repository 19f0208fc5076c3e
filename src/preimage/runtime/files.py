"""Writing a file whole or not at all."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from preimage.errors import Error, first_line

PathLike = str | os.PathLike[str]


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    draft = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        if path.is_dir():
            raise Error(f"cannot write {path}: it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {first_line(error)}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is complete.

    If `durable`, it reaches the disk first, so that not even a power cut leaves half a file.
    """
    with _draft_beside(Path(path)) as draft:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)


def check_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Fail now, rather than after the long job whose result goes to `path`."""
    for source in inputs:
        if os.path.isfile(path) and os.path.exists(source) and os.path.samefile(path, source):
            raise Error(f"cannot write {path}: it is an input of this command")
    with _draft_beside(Path(path)) as draft:
        draft.touch()
