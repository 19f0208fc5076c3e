"""The audit, without certificates, against standard AutoAttack at L∞ 0.3 on MNIST.

python benchmarks/autoattack.py [IMAGES] [MODEL...]
"""

import sys
from functools import partial

from peers import autoattack
from timing import print_machine, timed

import preimage

print_machine()
data = preimage.read("mnist", "test", limit=int(sys.argv[1]) if len(sys.argv) > 1 else 500)
x, y = data.images, data.labels
print("| Model | Images | AutoAttack leaves | in | The audit leaves | in | Speed |")
for name in sys.argv[2:] or ("adversarial-training", "mnist-linf"):
    model = preimage.zoo.load(name) if name in preimage.zoo.names() else preimage.load(name)
    report, ours = timed(partial(preimage.audit, model, x, y, "linf:0.3", certificates=False))
    found, theirs = timed(partial(autoattack, model, x, y, 0.3))
    left = (model(found).argmax(1) == y).float().mean()
    print(
        f"| {name} | {len(x)} | {left:.1%} | {theirs:.0f} s"
        f" | {report.robust_accuracy:.1%} | {ours:.0f} s | {theirs / ours:.1f}× |",
        flush=True,
    )
