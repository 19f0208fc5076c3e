"""The default audit, with certificates unused, beside standard AutoAttack.

The models are the four held-out networks of `networks.py`, and `mnist-linf`. Times are processor
seconds, so give it one thread.

OMP_NUM_THREADS=1 python benchmarks/autoattack.py CIFAR10_FOLDER [IMAGES...]
"""

import sys
import time
from collections.abc import Callable
from functools import partial

from networks import NETWORKS
from peers import autoattack
from timing import print_machine
from torch import Tensor, nn

import preimage


def measure(model: nn.Module, attack: Callable[[], object]) -> tuple[object, float, int]:
    """The result, its seconds, and its passes: images through the model, forward plus backward."""
    passes = []

    def count(_: nn.Module, inputs: tuple[Tensor], scores: Tensor) -> None:
        passes.append(len(scores))
        if scores.requires_grad:
            scores.register_hook(lambda gradient: passes.append(len(gradient)))

    with model.register_forward_hook(count):
        started = time.process_time()
        return attack(), time.process_time() - started, sum(passes)


def compare(name: str, model: nn.Module, data: preimage.Data, threat: str) -> None:
    x, y = data.images, data.labels
    audit = partial(preimage.audit, model, x, y, threat, certificates=False)
    report, ours, our_passes = measure(model, audit)
    found, theirs, their_passes = measure(model, partial(autoattack, model, x, y, threat))
    left = (model(found).argmax(1) == y).float().mean()
    print(
        f"| {name} | {threat} | {len(x):,} | {left:.1%} | {report.robust_accuracy:.1%}"
        f"{'' if report.status == 'complete' else f', {report.status}'}"
        f" | {theirs:.0f} s | {ours:.1f} s | {theirs / ours:.1f}×"
        f" | {their_passes / len(x):,.0f} | {our_passes / len(x):,.0f} |",
        flush=True,
    )


print_machine()
cifar = sys.argv[1]
# Neither is timed while it imports.
first = preimage.read("mnist", "train", limit=2)
preimage.audit(preimage.load("mnist"), first.images, first.labels, "l2:1", certificates=False)
autoattack(preimage.load("mnist"), first.images, first.labels, "l2:5")
print(
    "| Model | Threat | Images | AutoAttack leaves | We leave | It takes | We take | Speed", end=""
)
print(" | Its passes an image | Ours |")
for count in map(int, sys.argv[2:] or (1000, 100, 300)):
    digits = preimage.read("mnist", "test", limit=count)
    compare("mnist-linf", preimage.load("mnist-linf"), digits, "linf:0.3")
    for entry in (entry for entry in NETWORKS if entry.is_held_out):
        compare(entry.name, entry.load(cifar), entry.read("test", cifar, count), entry.threat)
