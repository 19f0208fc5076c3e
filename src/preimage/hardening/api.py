"""`harden`: adversarial training of a user's own network."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.auditing.api import audit
from preimage.data.class_names import match_classes
from preimage.data.dataset import Data, digest
from preimage.data.pictures.preparation import Preparation
from preimage.data.reader import Template, read
from preimage.errors import require
from preimage.hardening.guard import Guard
from preimage.hardening.scorer import Scorer
from preimage.hardening.training import pgd_loss, train_classifier
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run
from preimage.targets.calls import scores_of
from preimage.targets.kinds import open_target
from preimage.targets.target import Target, normalisation
from preimage.threats import Threat

_LEAST_IMAGES, _PROBE_IMAGES = 20, 8
_HELD_OUT, _LEAST_HELD_OUT, _HELD_OUT_VALUES = 200, 20, 3_000_000
_BATCH_SIZE, _LEAST_BATCH_SIZE, _BATCH_VALUES = 64, 8, 2_500_000
_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 7, 30, 500
_RATE, _SMALL_NETWORK = 1e-2, 250_000
_OVERSHOOT = 1.2
# bfloat16 rounds a bright pixel by up to half a level, which would swamp a smaller change.
_LEAST_CHANGE_FOR_AUTOCAST = 4 / 255


def harden(
    network: Any,
    data: Any,
    threat: str | Threat | None = None,
    *,
    sigma: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    epochs: float | None = None,
    steps: int = 8,
    rate: float | None = None,
    batch_size: int | None = None,
    audit_images: int | None = None,
    seed: int = 0,
    checkpoints: PathLike | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> nn.Module:
    """Train a copy of `network` on adversarial examples, and audit it before and after.

    Args:
        network: A torch module from images `[N, C, H, W]` to scores, which is left as it is; or
            `hf:NAME`, or such a model's folder.
        data: Training images: anything that `read` takes.
        threat: What to train for, such as `linf:0.3` or `l2:0.5`.
        sigma: Train for `smooth` instead, on Gaussian noise of this deviation. With a `threat` too,
            the noisy network is attacked as it trains. Accuracy under noise replaces the audits.
        mean: Subtracted from the pixels before the network gets them, as in `audit`.
        std: What they are then divided by.
        epochs: Passes over the data. By default 7, and up to 30 over few images.
        steps: Of PGD on each batch. Catastrophic overfitting doubles them.
        rate: The peak learning rate. By default 0.01, and less for a large network.
        batch_size: By default 64, and less for large images.
        audit_images: How many are held out for the two audits; 0 skips them. By default up to 200.
        seed: Seeds every random choice.
        checkpoints: A folder. With it, the same call goes on where a stopped one ended.
        device: Where to train. By default, the network's own.
        progress: Whether to show progress on standard error.

    Returns:
        The trained copy, in eval mode. Its attribute `hardening` is a dictionary of the settings,
        the guard's history, and the figures of the audits `before` and `after`.

    Raises:
        Error: The network has no gradient or does not fit the data, or a setting is out of range.
    """
    require(threat or sigma, "name a threat to train for, such as linf:8/255, or a sigma")
    parsed = Threat.parse(threat) if threat else None
    if parsed:
        require(parsed.radius > 0, "to train for a threat, its radius must be above 0")
        require(parsed.order, f"harden trains for linf, l2 and l1, not for {parsed.norm}")
    given: dict[str, Any] = {
        "epochs": epochs,
        "steps": steps,
        "rate": rate,
        "batch_size": batch_size,
    }
    for name, value in (given | {"sigma": sigma}).items():
        require(value is None or 0 < value < math.inf, f"{name} must be above 0")
    require((audit_images or 0) >= 0, "audit_images must be 0 or more")
    target = copy.copy(open_target(network))
    network, where = target.module, parse_device(device or target.device or "cpu")

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(where.type, enabled=False),
    ):
        images = _read_for(target, data)
        require(len(images) >= _LEAST_IMAGES, f"harden needs {_LEAST_IMAGES} images or more")
        target.normalisation = normalisation(mean, std, images.images.shape[1])
        with seeded(seed, "probe"):
            probe = images.sample(_PROBE_IMAGES)
            scorer = Scorer(target, probe.images.to(where, torch.float32), probe.labels, sigma)
        rest, watched, audited = _split(_numbered(images, scorer.classes), audit_images, seed)
        settings = _defaults(scorer, rest) | {k: v for k, v in given.items() if v is not None}
        require(settings["batch_size"] <= len(rest), f"batch_size must be {len(rest)} at most")
        seen = digest(rest.images, rest.labels, watched.images, *target.normalisation or ())
        identity = target.fingerprint() + seen
        run = Run(seed, identity, None if checkpoints is None else Path(checkpoints), progress)
        guard = Guard(scorer.train(), watched, parsed, settings["batch_size"])
        untrained = copy.deepcopy(scorer) if sigma else scorer
        _train(guard, scorer, rest, run.including(str(parsed), sigma, settings), **settings)
        # A fresh copy keeps the network's own precision, layout, device and frozen weights.
        hardened: Any = copy.deepcopy(network).eval()
        hardened.load_state_dict(scorer.network.state_dict())

    record = {
        "threat": parsed and str(parsed),
        "sigma": sigma,
        "images": len(rest),
        "seed": seed,
        **settings,
    }
    record["guard"] = guard.get_extra_state()
    options = {"mean": mean, "std": std, "seed": seed, "device": where}
    for name, model, noisy in [("before", network, untrained), ("after", hardened, scorer)]:
        if not len(audited):
            record[name] = None
        elif parsed and not sigma:
            record[name] = _audited(model, audited, parsed, **options)
        else:
            with seeded(seed, "noise"):
                scores = scores_of(noisy.eval(), audited.images.to(where), settings["batch_size"])
            accuracy = float((scores.argmax(1).cpu() == audited.labels).float().mean())
            record[name] = {"images": len(audited), "noisy_accuracy": accuracy}
    hardened.hardening = record
    return hardened


def _read_for(target: Target, source: Any) -> Data:
    if isinstance(source, Data) and not target.names:
        return source
    preparation = getattr(target.module, "preparation", None)
    like = Template(target.names, preparation if isinstance(preparation, Preparation) else None)
    data = read(source, "train", like=like, reduce=False, crop=True)
    require(
        like.classes
        or all(map(str.isdecimal, data.classes))
        or sorted(data.classes) == [*data.classes],
        "sorted() and natural order differ on these class names: "
        "set network.classes to the names in the order of its scores",
    )
    return data


def _numbered(data: Data, count: int) -> Data:
    """`data`, labelled by the position of each class among the network's `count` scores."""
    if len(data.classes) == count:
        return data
    numbers = tuple(map(str, range(count)))
    require(
        set(data.classes) <= set(numbers),
        f"the data has {len(data.classes)} classes and the network scores {count}: "
        "set network.classes to the names in the order of its scores",
    )
    places = torch.tensor(match_classes(data.classes, numbers))
    return replace(data, labels=places[data.labels], classes=numbers)


def _split(data: Data, audit_images: int | None, seed: int) -> tuple[Data, Data, Data]:
    """The images to train on, those that the guard watches, and those of the audits."""
    data = replace(data, images=data.images.float().cpu(), labels=data.labels.cpu())
    affordable = max(_LEAST_HELD_OUT, _HELD_OUT_VALUES // data.images[0].numel())
    usual = min(_HELD_OUT, affordable, len(data) // 10)
    require((audit_images or 0) <= len(data) // 2, f"audit_images must be {len(data) // 2} at most")
    rest, watched = data.hold_out(usual, seed)
    require(len(watched), "no class has an image to spare: harden needs 2 or more of a class")
    rest, audited = rest.hold_out(usual if audit_images is None else audit_images, seed)
    return rest, watched, audited


def _defaults(network: nn.Module, data: Data) -> dict[str, Any]:
    fitting = max(_LEAST_BATCH_SIZE, _BATCH_VALUES // data.images[0].numel())
    batch_size = min(_BATCH_SIZE, fitting, len(data))
    size = sum(weight.numel() for weight in network.parameters())
    return {
        "epochs": min(max(_EPOCHS, _LEAST_STEPS * batch_size // len(data)), _MOST_EPOCHS),
        # This comes to 0.0004 for a ResNet-50, whose features a high rate would erase.
        "rate": _RATE * min(1, _SMALL_NETWORK / size) ** 0.7,
        "batch_size": batch_size,
    }


def _train(
    guard: Guard, scorer: Scorer, data: Data, run: Run, epochs: float, steps: int, **settings: Any
) -> None:
    def loss(x: Tensor, y: Tensor, done: float) -> Tensor:
        if not guard.threat:
            return functional.cross_entropy(scorer(x), y)
        return pgd_loss(scorer, x, y, done, guard.threat, steps * guard.step_factor, _OVERSHOOT)

    threat, white = guard.threat, torch.ones_like(data.images[:1])
    change = threat.radius / float(threat.size(white)) if threat else scorer.sigma or 0
    autocast = scorer.takes_autocast and change >= _LEAST_CHANGE_FOR_AUTOCAST
    # Warps pay only where each image is seen many times.
    warp = None if epochs > 2 * _EPOCHS else 0
    train_classifier(
        "harden",
        guard,
        data,
        epochs,
        run,
        loss,
        warp=warp,
        autocast=autocast,
        review=guard.review,
        **settings,
    )
    with seeded(run.seed, "finish"):
        guard.finish()


def _audited(model: nn.Module, data: Data, threat: Threat, **options: Any) -> dict[str, Any]:
    report = audit(model, data.images, data.labels, threat, **options)
    if report.stopped_by:
        raise KeyboardInterrupt
    names = ("clean_accuracy", "robust_accuracy", "robust_interval", "status")
    return {"images": len(data), **{name: getattr(report, name) for name in names}}
