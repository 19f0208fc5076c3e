"""Strong attacks against the proofs of a model, which are not told of those proofs.

python benchmarks/soundness.py thorough MODEL DATA [IMAGES]  # the thorough audit, on a sample
python benchmarks/soundness.py marginal MODEL DATA [IMAGES]  # AutoAttack, on the narrowest proofs
"""

import sys

import torch
from peers import autoattack

import preimage

mode, name, source, *more = sys.argv[1:]
model, count = preimage.load(name), int(more[0]) if more else 500
threat = preimage.Threat.parse(model.record["threat"])
data = preimage.read(source, like=model, limit=count if mode == "thorough" else None)
x, y = data.images, data.labels
proved = model.certificate(x, threat).about(y).proved
if mode == "thorough":
    report = preimage.audit(model, x, y, threat, effort="thorough", certificates=False)
    is_broken = torch.tensor([outcome.accuracy < 1 for outcome in report.outcomes])[proved]
    print(f"{proved.float().mean():.1%} proved, {report.robust_accuracy:.1%} left, {report.status}")
else:
    radii, narrowest = model.radius(x[proved], threat.norm).topk(count, largest=False)
    x, y = x[proved][narrowest], y[proved][narrowest]
    is_broken = model(autoattack(model, x, y, str(threat))).argmax(1) != y
    print(f"the proved radii are at most {radii.max() / threat.radius:.3f} times the threat's")
print(f"{name} at {threat}: {int(is_broken.sum())} of {len(is_broken)} proofs were broken")
