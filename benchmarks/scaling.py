"""How time and memory grow with the images, and shrink with the workers.

python benchmarks/scaling.py
"""

import os
import tempfile
from pathlib import Path

from inputs import write_digits
from timing import Usage, cli, print_machine


def show(name: str, used: Usage) -> Usage:
    print(f"| {name} | {used.seconds:.1f} s | {used.megabytes:.0f} MB |", flush=True)
    return used


def audit(count: int, *options: object) -> Usage:
    line = ["audit", "adversarial-training", "mnist", "--threat", "linf:0.3", "--effort", "quick"]
    name = " ".join(map(str, [f"audit of {count:,} images", *options]))
    return show(name, cli(*line, "--limit", count, *options))


print_machine()
for count in (10_000, 100_000):
    with tempfile.TemporaryDirectory() as folder:
        used = cli("classify", write_digits(Path(folder), count))
        show(f"classify on {count:,} files, using {used.cores:.1f} cores", used)

few, many = audit(1000), audit(10_000)
print(f"Ten times the images take {many.seconds / few.seconds:.1f} times as long.")

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
one, two = (audit(10_000, "--workers", workers) for workers in (1, 2))
print(f"Two one-core workers are {one.seconds / two.seconds:.2f} times as fast as one.")
