"""The audit with no radius beside Foolbox's FMN with 1,000 steps, in L2 and processor seconds.

OMP_NUM_THREADS=1 python benchmarks/distances.py CIFAR10_FOLDER [IMAGES]
"""

import sys
import time

import foolbox
import torch
from networks import NETWORKS

import preimage

print("| Network | Images | FMN's median | in | Ours | in |")
for entry in (entry for entry in NETWORKS if entry.name in ("mnist-pgd-linf", "cifar10-trades-l2")):
    model = entry.load(sys.argv[1])
    data = entry.read("test", sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100)
    is_right = model(data.images).argmax(1) == data.labels
    x, y, started = data.images[is_right], data.labels[is_right], time.process_time()
    ours, middle = preimage.audit(model, x, y, "l2").distances, time.process_time()
    found = foolbox.attacks.L2FMNAttack(steps=1000).run(foolbox.PyTorchModel(model, (0, 1)), x, y)
    theirs = (found - x).flatten(1).norm(dim=1).where(model(found).argmax(1) != y, torch.inf)
    print(
        f"| {entry.name} | {len(x)} | {theirs.median():.4f} | {time.process_time() - middle:.0f} s"
        f" | {ours.median():.4f} | {middle - started:.0f} s |",
        flush=True,
    )
