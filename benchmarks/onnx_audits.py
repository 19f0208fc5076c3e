"""Six architectures, each audited as a torch module and as ONNX files.

python benchmarks/onnx_audits.py CIFAR10_FOLDER
"""

import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from networks import CACHE
from timing import print_machine

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from architectures import ARCHITECTURES, export

import preimage
from preimage.hardening.training import train_classifier
from preimage.runtime.training_loop import Run

THREAT, IMAGES = "linf:2/255", 100


def trained(name: str, data: preimage.Data) -> torch.nn.Module:
    torch.manual_seed(0)
    network, path = ARCHITECTURES[name](), CACHE / "benchmarks" / f"{name}.safetensors"
    if not path.exists():
        train_classifier(name, network, data, 3, Run(), warp=0, batch_size=64, autocast=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(network.state_dict(), path)
    network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval()


def audited(model: object, data: preimage.Data) -> str:
    started = time.process_time()
    report = preimage.audit(model, data.images, data.labels, THREAT)
    remark = "" if (report.status, report.access) == ("complete", "gradients") else report.verdict
    return f"{report.robust_accuracy:.1%}, {time.process_time() - started:.1f} s {remark}".strip()


if __name__ == "__main__":
    print_machine()
    test = preimage.read(sys.argv[1], "test", limit=IMAGES)
    train, x = preimage.read(sys.argv[1], "train", limit=6000), test.images
    print(f"Robust accuracy on {IMAGES} images at {THREAT}, and CPU time")
    print("| Network | torch | ONNX | ONNX, batch of 1 |")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[2:] or ARCHITECTURES:
            network = trained(name, train)
            free = export(network, Path(folder, "free.onnx"), x[:2])
            fixed = export(network, Path(folder, "one.onnx"), x[:1], free_batch=False)
            cells = [audited(m, test) for m in (network, free, fixed)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
