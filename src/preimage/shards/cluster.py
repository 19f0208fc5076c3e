"""Tasks on dask.distributed."""

import logging
import sys
import threading
import uuid
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import dask.config
import distributed
import torch

import preimage
from preimage.errors import Error, first_line, require
from preimage.runtime import deadline
from preimage.shards.result_store import Result, Task
from preimage.shards.serialisation import pack, unpack

_CONNECT_SECONDS = 10
_POLL_SECONDS = 1
_POLLS_BEFORE_NOTICE = 10
# A terminal sends Ctrl-C to the workers too. They leave it to the process that started them.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
# Dask's own setting returns memory to the system so eagerly that PyTorch runs at under half speed.
_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": 2**28, "MALLOC_MMAP_THRESHOLD_": 2**25}

# A task seeds the process's generators and hooks every module, so a process runs one at a time.
_turn = threading.Lock()
_unpacked: dict[str, Any] = {}


@dataclass(frozen=True)
class _Order:
    job: str
    task: bytes
    version: str
    threads: int | None
    seconds: float


def _work(shared: bytes, order: _Order) -> Result | None:
    """Runs on a worker. None means that the time ran out."""
    require(
        order.version == preimage.__version__,
        f"a worker has preimage {preimage.__version__}, and this is {order.version}",
    )
    with deadline.within(order.seconds), _turn, suppress(deadline.OutOfTime):
        torch.set_num_threads(order.threads or torch.get_num_threads())
        if order.job not in _unpacked:
            _unpacked.clear()
            _unpacked[order.job] = unpack(shared)
        task: Task = unpack(order.task)
        return task(_unpacked[order.job])
    return None


class Cluster:
    def __init__(self, client: distributed.Client, shared: bytes, threads: int | None) -> None:
        self.client, self.threads, self.job = client, threads, uuid.uuid4().hex
        # Unlike scattered data, a task's result is made again if the worker that holds it dies.
        self.shared = self._submit(bytes, shared)

    def _submit(self, *call: Any) -> "distributed.Future[Any]":
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(*call, pure=False)

    def run(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, Result]]:
        try:
            yield from self._run(tasks)
        except Error:
            raise
        except distributed.KilledWorker as error:
            raise Error("one shard killed several workers: are they out of memory?") from error
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise Error(f"the cluster failed: {cause}") from error

    def _run(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, Result]]:
        waiting, polls_alone = list(tasks)[::-1], 0
        running: dict[distributed.Future[Any], str] = {}
        while waiting or running:
            deadline.check()
            workers = len(self.client.nthreads())
            if not workers and (polls_alone := polls_alone + 1) == _POLLS_BEFORE_NOTICE:
                print("The scheduler has no worker; waiting for one.", file=sys.stderr)
            # One task for each worker: none then queues behind a slow one while another idles.
            while waiting and len(running) < max(1, workers):
                name = waiting.pop()
                limits = preimage.__version__, self.threads, deadline.seconds_left()
                order = _Order(self.job, pack(tasks[name]), *limits)
                running[self._submit(_work, self.shared, order)] = name
            with self.client.as_current(), suppress(TimeoutError):
                distributed.wait(list(running), _POLL_SECONDS, "FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                if (result := future.result()) is None:
                    raise deadline.OutOfTime
                yield running.pop(future), result


@contextmanager
def connect(shared: Any, workers: int | None, scheduler: str | None) -> Iterator[Cluster]:
    """A cluster of `workers` new processes, or the one behind `scheduler`."""
    payload, log = pack(shared), logging.getLogger("distributed")
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": _ENVIRONMENT}))
        address = stack.enter_context(_local(workers)) if workers else scheduler
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise Error(f"cannot reach the scheduler {address}: {first_line(error)}") from error
        stack.callback(client.close)
        threads = max(1, torch.get_num_threads() // workers) if workers else None
        yield Cluster(client, payload, threads)


def _local(workers: int) -> distributed.LocalCluster:
    # A scheduler runs whatever it is sent, so a throwaway TLS key keeps other local users out.
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        security=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        preload=[_IGNORE_CTRL_C],
        silence_logs=logging.CRITICAL,
    )
