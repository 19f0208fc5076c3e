"""`mnist` behind disguises that keep its decisions, and hide its gradient and its certificate.

python benchmarks/disguised.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from disguises import NoGrad, OnlyLabels, ThroughNumpy

import preimage

model, data = preimage.load("mnist"), preimage.read("mnist", "test", limit=500)
print("| Disguise | Plain PGD | Audit |")
for disguise in (None, NoGrad, OnlyLabels, ThroughNumpy):
    shown = disguise(model).eval() if disguise else model
    report = preimage.audit(shown, data.images, data.labels, "l2:1.58")
    name = disguise.__name__ if disguise else "none"
    print(f"| {name} | {report.plain_accuracy:.1%} | {report.robust_accuracy:.1%} |", flush=True)
