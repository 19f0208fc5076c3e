"""The fast solver against the paper's, on the same generator and images.

python benchmarks/solvers.py [IMAGES]
"""

import sys
from functools import partial

import torch
from timing import command, print_machine, seconds, timed

import preimage

print_machine()
count = int(sys.argv[1]) if len(sys.argv) > 1 else 100
print("| Model | Images | Paper | Fast | Speed | Objective | Accuracy, paper | fast |")
for name in ("mnist", "fashion-mnist"):
    fast, paper = (preimage.load(f"{name}-gan", solver=solver) for solver in ("fast", "paper"))
    data = preimage.read(name, "test", limit=count)
    noise = torch.randn(data.images.shape, generator=torch.Generator().manual_seed(0))
    cases = {"clean": data.images, "noisy": (data.images + 0.2 * noise).clamp(0, 1)}
    for case, x in cases.items():
        published, slow = timed(partial(paper, x))
        ours, quick = fast(x), seconds(partial(fast, x))
        excess = ours.amax(1).mean() / published.amax(1).mean() - 1
        right = [(scores.argmax(1) == data.labels).float().mean() for scores in (published, ours)]
        print(
            f"| {name}-gan | {count} {case} | {1e3 * slow / count:.0f} ms"
            f" | {1e3 * quick / count:.2f} ms"
            f" | {slow / quick:.0f}× | {excess:+.2%} | {right[0]:.1%} | {right[1]:.1%} |"
        )
    singles = data.images[:8].split(1)
    slow, quick = (seconds(lambda m=m, s=singles: list(map(m, s)), 1) / 8 for m in (paper, fast))
    print(
        f"| {name}-gan | one at a time | {1e3 * slow:.0f} ms | {1e3 * quick:.1f} ms"
        f" | {slow / quick:.0f}× |"
    )

code = "import preimage; preimage.load('mnist-gan')(preimage.read('mnist', 'test').images)"
used = command("-c", code)
print(f"10,000 images in one call: {used.seconds:.1f} s and {used.megabytes:.0f} MB, with start-up")
