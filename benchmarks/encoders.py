"""A model's figures on photographs or other test images, and the passes that its proofs take.

python benchmarks/encoders.py MODEL DATA [IMAGES]
"""

import sys
import time

import torch

import preimage

model = preimage.load(sys.argv[1])
data = preimage.read(sys.argv[2], like=model, limit=int(sys.argv[3]) if sys.argv[3:] else None)
x, threat, passes = data.images, model.record["threat"], []
model.encoder.register_forward_hook(lambda _, __, features: passes.append(len(features)))


def measured(name, compute):
    passes.clear()
    start = time.process_time()
    result = compute()
    seconds = (time.process_time() - start) / len(x)
    print(f"{name}: {sum(passes) / len(x):.0f} passes and {1000 * seconds:.2f} CPU ms an image")
    return result


torch.manual_seed(0)
labels = measured("labels", lambda: model.predict(x))
print(f"{len(x):,} images, accuracy {(labels == data.labels).float().mean():.2%}", flush=True)
if model.has_proofs:
    found = measured("proofs", lambda: model.certificate(x, threat, labels))
    proved = found.about(data.labels).proved.float().mean()
    print(f"proved at {threat}: {proved:.2%}, with confidence {found.confidence}")
