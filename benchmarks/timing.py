"""What the benchmarks share."""

import platform
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")


def seconds(call: Callable[[], object], repeats: int = 5) -> float:
    """The best of `repeats` runs, after one that warms up."""
    call()
    return min(timed(call)[1] for _ in range(repeats))


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    started = time.perf_counter()
    return call(), time.perf_counter() - started


@dataclass(frozen=True)
class Usage:
    seconds: float
    megabytes: float
    cores: float


def command(*arguments: object) -> Usage:
    """What one Python command uses. Needs Linux."""
    # A process between us and it, because a child starts with its parent's peak memory.
    watch = (
        "import resource, subprocess, sys, time; started = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "taken = time.perf_counter() - started;"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(taken, used.ru_maxrss / 1024, (used.ru_utime + used.ru_stime) / taken)"
    )
    line = [sys.executable, "-c", watch, sys.executable, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return Usage(*map(float, done.stdout.split()))


def cli(*arguments: object) -> Usage:
    return command("-m", "preimage", *arguments)


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
