"""The atlas against Madry's MNIST network: classifying, proving and training.

python benchmarks/atlas.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peers import madry, three_epochs
from timing import cli, print_machine, seconds, timed

import preimage


def micros(call, images: torch.Tensor, batch: int, repeats: int = 5) -> float:
    with torch.no_grad():
        taken = seconds(lambda: [call(part) for part in images.split(batch)], repeats)
    return 1e6 * taken / len(images)


print_machine()
model, x = preimage.load("mnist"), preimage.read("mnist", "test").images
networks = {
    "": madry().eval(),
    ", channels last": madry().eval().to(memory_format=torch.channels_last),
}
ours, ours_alone = micros(model, x, 1000), micros(model, x[:1000], 1)
print(f"mnist: {ours:.1f} µs an image in batches, {ours_alone:.0f} µs one at a time")
for layout, network in networks.items():
    batched = min(micros(network, x[:2000], batch, 2) for batch in (50, 250))
    alone = micros(network, x[:1000], 1)
    print(
        f"Madry{layout}: {batched:.0f} µs ({batched / ours:.1f}×), "
        f"{alone:.0f} µs ({alone / ours_alone:.1f}×)"
    )
proof = micros(lambda part: model.certify(part, "l2:1.58"), x, 10_000, 2)
print(f"certify at l2:1.58: {proof:.0f} µs ({proof / ours:.1f} classifications)")
print(f"radius in L2: {micros(model.radius, x[:2000], 2000, 1):.0f} µs")

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder) / "model.safetensors"
    taken = cli("train", "mnist", "--threat", "l2:1.58", "-o", file).seconds
    evaluate = [sys.executable, "-m", "preimage", "evaluate", file, "mnist", "--json"]
    result = json.loads(subprocess.check_output(evaluate))
print(
    f"default training: {taken:.0f} s, {result['accuracy']:.2%} clean, "
    f"{result['certified_accuracy']:.2%} proved"
)
_, taken = timed(lambda: three_epochs(preimage.read("mnist")))
print(f"3 epochs of Madry's network: {taken:.0f} s")
