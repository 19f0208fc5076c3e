"""Progress bars, on standard error."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track as rich_track

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 30


def track(items: Sequence[Item], label: str, *, show: bool = True) -> Iterator[Item]:
    """Yield `items`, with a bar on a terminal and an occasional line in a log."""
    if not show:
        yield from items
    elif sys.stderr.isatty():
        yield from rich_track(items, label, console=Console(stderr=True), transient=True)
    else:
        started = printed = time.monotonic()
        for done, item in enumerate(items, start=1):
            yield item
            if time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
                printed = time.monotonic()
                left = (printed - started) / done * (len(items) - done)
                print(f"{label}: {done}/{len(items)}, {left:.0f} s left", file=sys.stderr)
