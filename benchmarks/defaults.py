"""Default training on two kinds of set that pixels serve badly, beside nearest neighbours.

python benchmarks/defaults.py [characters | unequal CIFAR10_FOLDER]
"""

import sys
import time

import torch
from inputs import characters

import preimage

SIZES = [150, 80, 40, 25, 15, 10, 8, 6, 5, 5]


def unequal(data: preimage.Data) -> preimage.Data:
    """A few hundred of the images, in classes of very different sizes."""
    rows = [(data.labels == label).nonzero()[:size, 0] for label, size in enumerate(SIZES)]
    return data.take(torch.cat(rows))


def show(name: str, train: preimage.Data, test: preimage.Data) -> None:
    started = time.process_time()
    model = preimage.train(train, progress=False)
    seconds, result = time.process_time() - started, preimage.evaluate(model, test)
    nearest = torch.cdist(test.images.flatten(1), train.images.flatten(1)).argmin(1)
    print(
        f"| {name} | {len(train):,} | `{model.record['encoder']['name']}` | {seconds:.0f} s"
        f" | {result.accuracy:.1%} | {result.certified_accuracy:.1%} at {result.threat}"
        f" | {(train.labels[nearest] == test.labels).float().mean():.1%} |",
        flush=True,
    )


print("| Data | Images | Encoder | CPU time | Accuracy | Proved | Nearest neighbour |")
if sys.argv[1] == "characters":
    show("Characters", characters(5000, seed=0), characters(2000, seed=1))
else:
    for source in ("mnist", "fashion-mnist", sys.argv[2]):
        train, test = (preimage.read(source, split, limit=2000) for split in ("train", "test"))
        show(f"{source}, unequal", unequal(train), test)
