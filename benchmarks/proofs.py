"""How tight the bundled proofs are, and whether APGD with restarts can break any.

python benchmarks/proofs.py [MODEL...]
"""

import sys

import torch

import preimage
from preimage import attacks
from preimage.attacks.losses import leads, margin
from preimage.auditing.gradients.tracer import Repairs
from preimage.auditing.gradients.views import View

IMAGES, RESTARTS = 1000, 3

print("| Model | Threat | Images | Proved | Attacked | Certified images that APGD broke |")
for entry in preimage.list_models():
    if entry.name not in (sys.argv[1:] or ["mnist", "mnist-linf", "fashion-mnist"]):
        continue
    model, data = preimage.load(entry.name), preimage.read(entry.data, "test", limit=IMAGES)
    report = preimage.audit(model, data.images, data.labels, entry.threat)
    x = data.images[model.certify(data.images, entry.threat)]
    referee = attacks.Referee(model, x, model(x).argmax(1), entry.threat)
    # A tone curve hides gradients, so the attack sees through its flat parts.
    view = View("softened", model, model, Repairs(softened=True))
    torch.manual_seed(0)
    for targets in leads(model(x), referee.y).topk(RESTARTS).indices.T:
        referee.judge(
            "APGD", attacks.apgd(view, x, referee.y, entry.threat, loss=margin, targets=targets)
        )
    print(
        f"| {entry.name} | {entry.threat} | {IMAGES} | {report.certified_accuracy:.1%}"
        f" | {report.robust_accuracy:.1%} | {int((referee.accuracy == 0).sum())} of {len(x)} |",
        flush=True,
    )
