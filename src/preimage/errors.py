"""The exceptions that bad input can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Bad input. The message is one line that names the cause."""


class BrokenCertificate(Error):
    """An attack changed a prediction that the model had certified."""


class NewerFormat(Error):
    """A file was written by a later version of preimage."""


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside an `Error`."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:300]


def require(condition: object, message: str) -> None:
    if not condition:
        raise Error(message)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an optional feature."""
    try:
        yield
    except ImportError as error:
        raise Error(f"{first_line(error)}: install preimage with its [{extra}] extra") from error
