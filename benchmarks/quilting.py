"""Whether what survives the audit of `quilting` on MNIST is real robustness.

python benchmarks/quilting.py
"""

import torch
from torch.nn import functional

import preimage
from preimage import attacks
from preimage.attacks.gradient import margin_pgd

model, data = preimage.zoo.load("quilting"), preimage.read("mnist", "test", limit=100)
x, y, library = data.images, data.labels, model.defence.library[:, 0]

# Patch p beats the black one for some change within 0.3 of black only if 0.6 Σp > Σp².
reachable = library[0.6 * library.sum(1) > library.square().sum(1)]
print(
    f"A blank patch can become {len(reachable)} of the {len(library)} patches at most. "
    f"The inkiest of them has a mean of {reachable.mean(1).max():.2f}."
)


def soft_quilt(images: torch.Tensor) -> torch.Tensor:
    """A softmax over the library in place of the nearest patch, and a mean in place of the cut."""
    patches = functional.unfold(functional.pad(images, (0, 1, 0, 1), "replicate"), 5, stride=3).mT
    nearness = 2 * patches @ library.T - library.square().sum(1)
    pieces = (nearness / 0.3).softmax(2) @ library
    total, cover = (functional.fold(p.mT, 29, 5, stride=3) for p in (pieces, pieces * 0 + 1))
    return (total / cover)[..., :28, :28]


torch.manual_seed(0)
for threat in ("linf:0.3", "linf:0.4"):
    view, referee = (
        attacks.bpda(model, {"defence": soft_quilt}),
        attacks.Referee(model, x, y, threat, draws=16),
    )
    referee.judge("BPDA", margin_pgd(view, x, y, threat, steps=100, confidence=None))
    print(f"A surrogate written for it leaves {referee.robust_accuracy:.0%} at {threat}.")
