"""Running the tasks that are not finished yet, here or on a cluster."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from preimage.errors import needing, require
from preimage.runtime.progress import track
from preimage.shards.result_store import Result, ResultStore, Task

if TYPE_CHECKING:
    from preimage.shards.cluster import Cluster

_MOST_WORKERS = 256


@dataclass(frozen=True)
class Where:
    """With neither field set, in this process."""

    workers: int | None = None
    """Processes to start on this machine."""
    scheduler: str | None = None
    """The address of a dask.distributed scheduler."""

    def __post_init__(self) -> None:
        require(self.workers is None or not self.scheduler, "choose one of workers and scheduler")
        is_valid = self.workers is None or 1 <= self.workers <= _MOST_WORKERS
        require(is_valid, f"workers must be 1 to {_MOST_WORKERS}")

    @property
    def is_here(self) -> bool:
        return self.workers is None and not self.scheduler


class Runner(ExitStack):
    """Calls each task with `shared`, and stores each result as it arrives."""

    def __init__(
        self, shared: Any, store: ResultStore, where: Where, progress: bool = False
    ) -> None:
        super().__init__()
        self.shared, self.store, self.where, self.progress = shared, store, where, progress

    @cached_property
    def _cluster(self) -> "Cluster":
        with needing("cluster"):
            from preimage.shards.cluster import connect

            return self.enter_context(
                connect(self.shared, self.where.workers, self.where.scheduler)
            )

    def run(self, label: str, tasks: Mapping[str, Task]) -> Iterator[tuple[str, Result]]:
        """Each task's name and result: first those in the store, then the rest as they finish."""
        left = {}
        for name, task in tasks.items():
            if result := self.store.get(name):
                yield name, result
            else:
                left[name] = task
        if self.where.is_here or not left:
            results: Iterator[tuple[str, Result]] = ((n, t(self.shared)) for n, t in left.items())
        else:
            results = self._cluster.run(left)
        for _ in track(range(len(left)), label, show=self.progress):
            name, result = next(results)
            self.store.put(name, result)
            yield name, result
