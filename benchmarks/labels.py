"""An undefended MNIST network behind a service that gives only labels and fails one call in 20.

python benchmarks/labels.py [IMAGES]
"""

import sys
from contextlib import suppress
from itertools import count

import foolbox
import numpy as np
import torch
from torch import Tensor, nn

import preimage

RADIUS, QUERIES = 2.5, 2000
network = preimage.zoo.load("undefended").requires_grad_(False)
data = preimage.read("mnist", "test", limit=int(sys.argv[1]) if len(sys.argv) > 1 else 100)
x, y, calls = data.images, data.labels, count(1)


def service(images: np.ndarray) -> np.ndarray:
    if not next(calls) % 20:
        raise ConnectionError
    return network(torch.from_numpy(images)).argmax(1).numpy()


class Metered(nn.Module):
    """Keeps each image's nearest mistake, until its queries are spent. It never fails."""

    def __init__(self) -> None:
        super().__init__()
        self.asked, self.least = 0, torch.full((len(x),), torch.inf)

    def forward(self, points: Tensor) -> Tensor:
        # Foolbox always asks about one point for each image.
        if (asked := self.asked + 1) > QUERIES:
            raise StopIteration
        labels = network(points).argmax(1)
        sizes = (points - x).flatten(1).norm(dim=1).where(labels != y, torch.inf)
        self.asked, self.least = asked, self.least.minimum(sizes)
        return nn.functional.one_hot(labels, 10).float()


report = preimage.audit(service, x, y, f"l2:{RADIUS}", queries=QUERIES)
print(f"The audit leaves {report.robust_accuracy:.1%} of {len(x)} images at L2 {RADIUS}", end="")
print(f" in {report.queries / len(x):,.0f} queries each, and is {report.status}.")
# HopSkipJump gets its starting points free: the nearest images of other classes.
gaps = torch.cdist(x.flatten(1), x.flatten(1)).where(network(x).argmax(1) != y[:, None], torch.inf)
metered = Metered().eval()
with suppress(StopIteration):
    model = foolbox.PyTorchModel(metered, bounds=(0, 1))
    foolbox.attacks.HopSkipJumpAttack().run(model, x, y, starting_points=x[gaps.argmin(1)])
left = (metered.least > RADIUS) & (network(x).argmax(1) == y)
print(f"HopSkipJump leaves {left.float().mean():.1%} in {metered.asked:,} queries each.")
