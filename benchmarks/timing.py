"""What the benchmarks share."""

import platform
import subprocess
import sys
import time
from collections.abc import Callable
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


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of one Python command. Needs Linux."""
    watch = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    line = [sys.executable, "-c", watch, sys.executable, *map(str, arguments)]
    output, taken = timed(lambda: subprocess.check_output(line))
    return taken, float(output)


def print_machine() -> None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")
