"""The audit and the proofs under every kind of threat. docs/threats.md has the results.

python benchmarks/threats.py peers CIFAR10_FOLDER [NETWORK...]  # the audit against other attacks
python benchmarks/threats.py proofs                             # the audit against sparse proofs
python benchmarks/threats.py table [MODEL...]                   # four models under every threat
"""

import itertools
import sys
import time

import torch
from networks import NETWORKS
from torch import Tensor, nn

import preimage
from preimage import Threat, zoo
from preimage.threats.spatial import warp

# Each network's images and threats.
PEERS = {
    "mnist-pgd-linf": (60, "l1:4 l0:3 patch:3 rotate:30 shift:3"),
    "cifar10-fgsm-linf": (40, "l1:8 l0:2 patch:2 rotate:10 shift:2"),
}
THREATS = "l2:1.58 linf:0.3 l1:8 l0:8 patch:3 rotate:30 shift:3 rotate:30+shift:3".split()
# Each model's images and effort.
MODELS = {
    "mnist": (50, "standard"),
    "mnist-linf": (50, "standard"),
    "mnist-gan": (10, "quick"),
    "adversarial-training": (50, "standard"),
}
PROOF_IMAGES = 500
PEER_NAMES = {
    "l1": "FMN, 1,000 steps",
    "l0": "greedy pixels",
    "patch": "every solid patch",
    "rotate": "every whole angle",
    "shift": "every whole shift",
}


@torch.no_grad()
def leads(model: nn.Module, points: Tensor, label: Tensor) -> Tensor:
    scores = torch.cat([model(part) for part in points.split(256)])
    return scores.index_fill(1, label, -torch.inf).amax(1) - scores[:, label]


def painted(image: Tensor, side: int) -> Tensor:
    """The image with a solid square of each corner of the colour cube, in each place."""
    channels, height, width = image.shape
    colours = torch.tensor(list(itertools.product((0.0, 1.0), repeat=channels)))[..., None, None]
    places = list(itertools.product(range(height - side + 1), range(width - side + 1)))
    points = image.repeat(len(places), len(colours), 1, 1, 1)
    for number, (top, left) in enumerate(places):
        points[number, :, :, top : top + side, left : left + side] = colours
    return points.flatten(0, 1)


def greedy_pixels(model: nn.Module, image: Tensor, label: Tensor, threat: Threat) -> bool:
    for _ in range(int(threat.radius)):
        points = painted(image, 1)
        lead, best = leads(model, points := points[(points != image).flatten(1).any(1)], label).max(
            0
        )
        if lead > 0:
            return True
        image = points[best]
    return False


def solid_patches(model: nn.Module, image: Tensor, label: Tensor, threat: Threat) -> bool:
    return bool(leads(model, painted(image, int(threat.radius)), label).max() > 0)


def whole_poses(model: nn.Module, image: Tensor, label: Tensor, threat: Threat) -> bool:
    limits = [round(threat.radius * part) for part in threat.unit]
    poses = torch.cartesian_prod(*(torch.arange(-limit, limit + 1.0) for limit in limits))
    return bool(leads(model, warp(image.expand(len(poses), -1, -1, -1), poses), label).max() > 0)


def broken_by_peer(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    if threat.norm == "l1":
        import foolbox

        attack = foolbox.attacks.L1FMNAttack(steps=1000)
        found = attack.run(foolbox.PyTorchModel(model, (0, 1)), x, y)
        is_wrong = model(found).argmax(1) != y
        return is_wrong & (threat.size(found - x) <= threat.radius)
    attack = {"l0": greedy_pixels, "patch": solid_patches}.get(threat.norm, whole_poses)
    broken = [attack(model, image, label, threat) for image, label in zip(x, y, strict=True)]
    return torch.tensor(broken)


def survivors(report: preimage.Report) -> Tensor:
    return torch.tensor([outcome.accuracy >= 0.5 for outcome in report.outcomes])


def peers(cifar: str, *names: str) -> None:
    print("| Network | Images | Threat | Audit leaves | Other attack | It leaves |", end="")
    print(" Broken by it alone | CPU seconds, audit and other |")
    for network in (n for n in NETWORKS if n.name in (names or PEERS)):
        count, threats = PEERS[network.name]
        model, data = network.load(cifar), network.read("test", cifar, count)
        x, y = data.images, data.labels
        for threat in map(Threat.parse, threats.split()):
            start = time.process_time()
            ours = survivors(report := preimage.audit(model, x, y, threat))
            middle, theirs = time.process_time(), model(x).argmax(1) == y
            name = PEER_NAMES[threat.norm]
            broken = broken_by_peer(model, x[theirs], y[theirs], threat)
            theirs[theirs.clone()] = ~broken
            print(
                f"| {network.name} | {count} | {threat} | {int(ours.sum())}{mark(report)} | {name}"
                f" | {int(theirs.sum())} | {int((ours & ~theirs).sum())}"
                f" | {middle - start:.0f}, {time.process_time() - middle:.0f} |",
                flush=True,
            )


def mark(report: preimage.Report) -> str:
    return "" if report.status == "complete" else f" ({report.status})"


def proofs() -> None:
    """The audit is not told of the proofs, so proved images get all of its attacks."""
    model, data = preimage.load("mnist"), preimage.read("mnist", "test", limit=PROOF_IMAGES)
    x, y = data.images, data.labels
    print("| Threat | Proved | Attacked | Proofs broken | CPU ms a proof |")
    for threat in ("l0:8", "patch:3", "l1:8"):
        start = time.process_time()
        proved = model.certify(x, threat) & (model.predict(x) == y)
        each = 1000 * (time.process_time() - start) / len(x)
        report = preimage.audit(model, x, y, threat, certificates=False)
        print(
            f"| {threat} | {proved.float().mean():.1%} | {report.robust_accuracy:.1%}{mark(report)}"
            f" | {int((proved & ~survivors(report)).sum())} of {int(proved.sum())} | {each:.1f} |",
            flush=True,
        )


def table(*names: str) -> None:
    """Each cell is the percentage that is proved, if there is a proof, and that is left."""
    print("| Model | Images | Clean |", " | ".join(THREATS), "|")
    for name in names or MODELS:
        (count, effort), is_ours = MODELS[name], name not in zoo.names()
        model = preimage.load(name) if is_ours else zoo.load(name)
        data = preimage.read("mnist", "test", limit=count)
        print(f"| {name} | {count} ", end="")
        for threat in THREATS:
            report = preimage.audit(model, data.images, data.labels, threat, effort=effort)
            proved = report.certified_accuracy
            cell = "" if proved is None else f"{100 * proved:.0f} to "
            clean = f"| {100 * report.clean_accuracy:.0f} " * (threat == THREATS[0])
            print(
                f"{clean}| {cell}{100 * report.robust_accuracy:.0f}{mark(report)} ",
                end="",
                flush=True,
            )
        print("|")


if __name__ == "__main__":
    {"peers": peers, "proofs": proofs, "table": table}[sys.argv[1]](*sys.argv[2:])
