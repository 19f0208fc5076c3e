"""Every feature, through Python and the command line, beside a peer or a baseline.

python benchmarks/features.py [WORD...]     # only the rows whose name holds one of the words
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from inputs import characters, tinted, triples, write_digits
from peers import adversarial_epoch, autoattack, madry, three_epochs
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from threats import PEER_NAMES, broken_by_peer
from timing import cli, command, print_machine, seconds, timed

import preimage
from preimage import attacks, zoo
from preimage.models.catalogue import sample_folder

Call = Callable[[], object]


def is_wanted(name: str) -> bool:
    return any(word in name for word in sys.argv[1:] or [""])


def best(call: Call) -> float:
    """Quick calls are repeated."""
    _, first = timed(call)
    return first if first > 2 else seconds(call, max(1, min(20, int(0.5 / first))))


def shown(taken: float) -> str:
    return f"{taken:.2f} s" if taken >= 0.1 else f"{1e3 * taken:.3g} ms"


def row(name: str, ours: Call, peer: str = "", theirs: Call | None = None, line: Sequence = ()):
    if not is_wanted(name):
        return
    taken, other = best(ours), theirs and best(theirs)
    cells = [
        name,
        shown(taken),
        peer,
        *([shown(other), f"{other / taken:.2f}×"] if other else "  "),
    ]
    used = line and cli(*line)
    cells += [shown(used.seconds), f"{used.megabytes:.0f} MB"] if used else "  "
    print("| " + " | ".join(cells) + " |", flush=True)


@torch.no_grad()
def in_batches(network: torch.nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
    return [network(part) for part in x.split(250)]


def start_up() -> None:
    sample = write_digits(work / "one", 1)
    lines = {
        "import torch": ["-c", "import torch"],
        "preimage --help": ["-m", "preimage", "--help"],
        "preimage classify, one image": ["-m", "preimage", "classify", sample],
    }
    rounds = [[command(*line) for line in lines.values()] for _ in range(5)]
    least = [min(runs, key=lambda used: used.seconds) for runs in zip(*rounds, strict=True)]
    for name, used in list(zip(lines, least, strict=True))[1:]:
        print(
            f"| start-up: `{name}` | | `import torch` | {shown(least[0].seconds)}"
            f" | {least[0].seconds / used.seconds:.2f}× | {shown(used.seconds)}"
            f" | {used.megabytes:.0f} MB |"
        )


def labels_and_proofs() -> None:
    x, y = digits.images, digits.labels
    for name, threat, counts in [
        ("mnist", "l2:1.58", (1, 1000)),
        ("mnist-linf", "linf:0.3", (200,)),
    ]:
        model = preimage.load(name)
        for count in counts:
            part = x[:count]
            apgd = partial(attacks.apgd, model, part, y[:count], threat)
            line = ["evaluate", name, "mnist", "--limit", count]
            row(
                f"certify: {count:,} at {threat}",
                partial(model.certify, part, threat),
                "one APGD run",
                apgd,
                line,
            )
        part, norm = x[: count // 5], threat.partition(":")[0]
        fab = partial(attacks.fab, model, part, y[: len(part)], f"{norm}:0.001", rivals=1)
        row(f"radius: {len(part)} in {norm}", partial(model.radius, part, norm), "one FAB run", fab)
    fast, paper = (preimage.load("mnist-gan", solver=solver) for solver in ("fast", "paper"))
    for count in (1, 20):
        line = ["evaluate", "mnist-gan", "mnist", "--limit", count]
        calls = (partial(model, x[:count]) for model in (fast, paper))
        row(f"GAN: {count} MNIST", next(calls), "the paper's solver", next(calls), line)


def many_classes() -> None:
    model = preimage.train(triples("train", 60), epochs=0, progress=False)
    x, _ = triples("test", 4)
    if not torch.equal(model.predict(x), model(x).argmax(1)):
        sys.exit("the shortlist changed a label")
    exhaustive = "exhaustive search", partial(model, x)
    row("predict: 4,000 in 1,000 classes", partial(model.predict, x), *exhaustive)


def files() -> None:
    network = madry().eval()

    def pillow_and_network(folder: Path) -> None:
        images = [Image.open(path).convert("L").resize((28, 28)) for path in folder.rglob("*.*")]
        in_batches(network, torch.tensor(np.stack(images))[:, None] / 255)

    for count, kind in [(10, "PNG"), (5000, "PNG"), (300, "photo")]:
        folder = write_digits(work / f"{kind}{count}", count, photos=kind == "photo")
        theirs = "Pillow and Madry's network", partial(pillow_and_network, folder)
        for name, prove in [("labels", False), ("with radii", True)]:
            ours = partial(preimage.classify, mnist, folder, prove=prove)
            line = ["classify", folder, "--prove" if prove else "--no-prove"]
            row(f"classify, {name}: {count:,} {kind} files", ours, *theirs, line)
    levels = (255 * digits.images).round().byte().numpy()
    table = np.column_stack([digits.labels, levels.reshape(len(levels), -1)])
    np.savetxt(file := work / "digits.csv", table, "%d", ",")
    loadtxt = "`numpy.loadtxt`", partial(np.loadtxt, file, delimiter=",")
    row("read: CSV of 10,000", partial(preimage.read, file), *loadtxt, ["evaluate", "mnist", file])
    image, picture = next(folder.rglob("*.jpg")), work / "why.png"
    line = ["explain", image, "-o", picture]
    row("explain: one photo file", lambda: preimage.explain(mnist, image).save(picture), line=line)


def own_data() -> None:
    for count in (300, 10_000):
        data, file, saved = tinted("train", count), work / "own.npz", work / "own.safetensors"
        np.savez(file, images=data.images.numpy(), labels=data.labels.numpy())
        peer = "3 epochs of Madry's network", partial(three_epochs, data)
        ours = partial(preimage.train, data, progress=False)
        row(f"train: {count:,} of 3×20×44, 30 classes", ours, *peer, ["train", file, "-o", saved])
    model, x = preimage.load(saved), data.images[:5000]
    peer = "Madry's network", partial(in_batches, madry(x.shape[1:], 30).eval(), x)
    row("trained model, scores: 5,000", partial(model, x), *peer)
    line = ["evaluate", saved, file, "--limit", 5000]
    row(
        "trained model, evaluate: 5,000",
        lambda: preimage.evaluate(model, data.sample(5000)),
        line=line,
    )


def deploying() -> None:
    file = work / "model.onnx"
    theirs = madry().eval(), (digits.images[:2],), work / "madry.onnx"
    peer = partial(torch.onnx.export, *theirs, verbose=False)
    ours, line = partial(preimage.export, mnist, file), ["export", "mnist", "-o", file]
    ours()  # Whichever came first would pay for importing the exporter.
    row("export: `mnist`", ours, "exporting Madry's network", peer, line)
    X, y = load_digits(return_X_y=True)
    for step in ("fit", "predict"):
        models = preimage.Estimator().fit(X, y), SVC().fit(X, y)
        ours, theirs = (partial(getattr(m, step), *(X, y)[: 1 + (step == "fit")]) for m in models)
        row(f"export, estimator's {step}: 1,797 of 8×8", ours, "an RBF SVM", theirs)


def auditing() -> None:
    for name, radius, count in [("undefended", 0.05, 20), ("adversarial-training", 0.3, 100)]:
        model, data = zoo.load(name), digits.sample(count)
        ours = partial(preimage.audit, model, data.images, data.labels, f"linf:{radius}")
        peer = "AutoAttack", partial(autoattack, model, data.images, data.labels, f"linf:{radius}")
        line = ["audit", name, "mnist", "--threat", f"linf:{radius}", "--limit", count]
        row(f"audit: {count} on `{name}`", ours, *peer, line)


def encoders() -> None:
    photos, clothes = characters(1000, seed=5), preimage.read("fashion-mnist", "test")
    for name, data in [("cifar10", photos), ("fashion-mnist-linf", clothes)]:
        model, x = preimage.load(name), data.images[:1000]
        threat, network = model.record["threat"], madry(x.shape[1:]).eval()
        for count in (1, 1000):
            theirs = "Madry's network", partial(in_batches, network, x[:count])
            row(f"encoder, scores: {count:,} by `{name}`", partial(model, x[:count]), *theirs)
        scores = "its own scores", partial(model, x)
        row(f"encoder, certify: 1,000 by `{name}`", partial(model.certify, x, threat), *scores)
        line = ["classify", sample_folder("fashion-mnist"), "--model", name]
        radius = partial(model.radius, x, threat.partition(":")[0])
        row(f"encoder, radius: 1,000 by `{name}`", radius, *scores, line)


def other_proofs() -> None:
    x, y = digits.images[:100], digits.labels[:100]
    for threat in ("l0:8", "l1:8", "patch:3"):
        peer = "one PGD run", partial(attacks.pgd, mnist, x, y, threat, steps=100)
        line = ["evaluate", "mnist", "mnist", "--threat", threat, "--limit", 100]
        row(f"sparse proof: 100 at {threat}", partial(mnist.certify, x, threat), *peer, line)
    network, x = zoo.load("adversarial-training"), x[:20]
    smoothed = preimage.smooth(network, 0.25)

    def fixed_draws() -> None:
        for image in x:
            in_batches(network, image + 0.25 * torch.randn(1100, *image.shape))

    line = ["smooth", "adversarial-training", "mnist", "--sigma", 0.25, "--limit", 20]
    peer = "Cohen's 100 + 1,000 draws", fixed_draws
    row("smooth: 20 at l2:0.25", partial(smoothed.certify, x, "l2:0.25"), *peer, line)


def other_audits() -> None:
    network, data = zoo.load("adversarial-training"), digits.sample(30)
    x, y, file = data.images, data.labels, work / "network.onnx"
    free = [{0: torch.export.Dim("batch", max=2**20)}]
    torch.onnx.export(network, (x,), file, dynamic_shapes=free, verbose=False)

    def line(model: object, threat: str, *more: object) -> list:
        return ["audit", model, "mnist", "--threat", threat, "--limit", 30, *more]

    ours, peer = (partial(preimage.audit, model, x, y, "linf:0.3") for model in (file, network))
    reports = [work / "onnx", work / "torch"]
    saved = line(file, "linf:0.3", "-o", reports[0])
    row("threats, ONNX audit: 30 at linf:0.3", ours, "the torch audit", peer, saved)
    for threat in ("l1:4", "l0:3", "patch:3", "rotate:30", "l2"):
        ours, peer = partial(preimage.audit, network, x, y, threat), ("", None)
        if ":" in threat:
            within = preimage.Threat.parse(threat)
            peer = PEER_NAMES[within.norm], partial(broken_by_peer, network, x, y, within)
        row(f"threats, audit: 30 at {threat}", ours, *peer, line("adversarial-training", threat))
    preimage.audit(network, x, y, "linf:0.3", folder=reports[1])
    compared = partial(preimage.compare, reports)
    row("threats, compare: 2 reports", compared, line=["compare", *reports])


def hardening() -> None:
    network, data = zoo.load("undefended"), preimage.read("mnist", limit=2000)
    ours = partial(
        preimage.harden, network, data, "linf:0.1", epochs=1, audit_images=0, progress=False
    )
    options = "--threat linf:0.1 --limit 2000 --epochs 1 --audit-images 0 -o".split()
    line = ["harden", "undefended", "mnist", *options, work / "hard.safetensors"]
    peer = "a loop on Foolbox's PGD", partial(adversarial_epoch, network, data, 0.1)
    row("harden: an epoch of 2,000", ours, *peer, line)


def reproducing() -> None:
    from preimage.paper.inversion_paper import reproduce

    line = ["reproduce", "figure-4", "-o", work / "paper"]
    row("reproduce: Figure 4", partial(reproduce, work / "paper", ["figure-4"]), line=line)


GROUPS = {
    "start-up": start_up,
    "certify radius GAN": labels_and_proofs,
    "predict": many_classes,
    "classify read explain": files,
    "train": own_data,
    "export": deploying,
    "audit": auditing,
    "encoder": encoders,
    "sparse smooth": other_proofs,
    "threats": other_audits,
    "harden": hardening,
    "reproduce": reproducing,
}

print_machine()
print("| Feature and input | Python | Peer | Its time | Our speed | Command | Its peak memory |")
print("| --- | --- | --- | --- | --- | --- | --- |")
mnist, digits = preimage.load("mnist"), preimage.read("mnist", "test")
with tempfile.TemporaryDirectory() as temporary:
    work = Path(temporary)
    for words, group in GROUPS.items():
        if is_wanted(words):
            group()
