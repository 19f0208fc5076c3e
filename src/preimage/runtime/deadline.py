"""A time limit that reaches into the middle of an attack."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_end: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """Like Ctrl-C, it passes the handlers that forgive a model's own exceptions."""


@contextmanager
def _until(end: float) -> Iterator[None]:
    token = _end.set(end)
    try:
        yield
    finally:
        _end.reset(token)


def within(seconds: float) -> AbstractContextManager[None]:
    return _until(min(_end.get(), time.monotonic() + seconds))


def suspended() -> AbstractContextManager[None]:
    """For the little that has to be done whatever the time. The clock runs on."""
    return _until(math.inf)


def seconds_left() -> float:
    return _end.get() - time.monotonic()


def check() -> None:
    if seconds_left() < 0:
        raise OutOfTime
