"""`train`: from labelled images to a classifier that has been measured on held-out ones."""

from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from preimage.atlas.proofs import PROVERS
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training.trainer import train_atlas
from preimage.data.dataset import Data, digest
from preimage.data.reader import read
from preimage.data.validation import check_images
from preimage.errors import require
from preimage.gan.model import GanClassifier
from preimage.gan.settings import PRESETS, GanSettings
from preimage.gan.training import train_gan
from preimage.inversion.classifier import InversionClassifier
from preimage.models.calibration import fit_temperature
from preimage.models.evaluation import evaluate
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.runtime.training_loop import Run
from preimage.threats import Threat

_MAX_HELD_OUT = 3000
_FAMILIAR_SHARE = 0.995
# Below this many images, each one counts: the atlas is trained again with the held-out ones.
_REFIT_BELOW = 10_000


def train(
    data: Any,
    threat: str | Threat | None = None,
    *,
    generator: str = "atlas",
    seed: int = 0,
    preset: str = "default",
    checkpoints: PathLike | None = None,
    progress: bool = True,
    device: str | torch.device = "cpu",
    **settings: Any,
) -> InversionClassifier:
    """Train a classifier.

    Args:
        data: Anything that `read` takes.
        threat: What an atlas is trained to be proved safe within; by default an L2 margin.
        generator: `atlas` or `gan`.
        seed: Of every random choice.
        preset: A GAN's starting settings, `default` or `paper`.
        checkpoints: A folder, from which a stopped run goes on when it is called again.
        progress: Whether to show a progress bar.
        device: Where to train.
        settings: Fields of `AtlasSettings` or `GanSettings`.

    Returns:
        The model. `model.record["held_out"]` has its figures on images kept out of training.

    Raises:
        Error: The data or a setting is not valid, or the generator cannot train for the threat.
    """
    data = read(data)
    data = replace(data, images=data.images.detach(), labels=data.labels.cpu())
    check_images(data.images)
    require(len(data.classes) >= 2, f"training needs 2 classes or more, not {list(data.classes)}")
    empty = (data.labels.bincount(minlength=len(data.classes)) == 0).nonzero()[:, 0].tolist()
    require(not empty, f"there is no training image of {[data.classes[i] for i in empty[:10]]}")
    chosen = _settings(generator, preset, settings)
    parsed = None if threat is None else Threat.parse(threat)
    require(not parsed or parsed.radius > 0, "to train for a threat, its radius must be above 0")
    require(not parsed or generator == "atlas", "only the atlas generator trains for a threat")
    trainable = [kind for kind, prover in PROVERS.items() if prover.is_trainable]
    require(
        not parsed or type(parsed) in trainable,
        f"an atlas cannot be trained for {parsed}: train for "
        f"{' or '.join(kind.norm for kind in trainable)}, then evaluate at {parsed}",
    )
    where, folder = parse_device(device), None if checkpoints is None else Path(checkpoints)

    def fit_to(part: Data) -> InversionClassifier:
        run = Run(seed, digest(part.images, part.labels), folder, progress=progress)
        part = replace(part, images=part.images.float().to(where), labels=part.labels.to(where))
        model: InversionClassifier
        with torch.inference_mode(False), torch.autocast(where.type, enabled=False):
            if isinstance(chosen, AtlasSettings):
                model = train_atlas(part, parsed, chosen, run)
            else:
                model = GanClassifier(chosen, part.classes, part.preparation)
                networks = train_gan(part.images, part.labels, len(part.classes), chosen, run)
                model.generator, model.encoder = networks
                model.record = {"settings": asdict(chosen), "threat": None}
            # Float16 halves the file. Rounding now makes the saved model the measured one.
            model.load_state_dict({name: w.half() for name, w in model.state_dict().items()})
            return model.requires_grad_(False).to(where).eval()

    rest, held_out = data.hold_out(min(_MAX_HELD_OUT, max(1, len(data) // 6)), seed)
    model = fit_to(rest)
    record, limit = _measure(model, held_out) if len(held_out) else ({"held_out": None}, None)
    if generator == "atlas" and len(data) < _REFIT_BELOW and len(held_out):
        model = fit_to(data)
    model.unfamiliar_above = limit
    model.record.update(record, seed=seed, images=len(data))
    return model


def _settings(generator: str, preset: str, given: dict[str, Any]) -> AtlasSettings | GanSettings:
    require(generator in ("atlas", "gan"), f"unknown generator {generator!r}: use atlas or gan")
    presets: dict[str, Any] = PRESETS if generator == "gan" else {"default": AtlasSettings()}
    require(preset in presets, f"the {generator} generator's presets are {', '.join(presets)}")
    given = {name: value for name, value in given.items() if value is not None}
    known = [field.name for field in fields(presets[preset])]
    require(
        not (unknown := [name for name in given if name not in known]),
        f"the {generator} generator has no setting {', '.join(unknown)}; it has {', '.join(known)}",
    )
    return replace(presets[preset], **given)


def _measure(model: InversionClassifier, held_out: Data) -> tuple[dict[str, Any], float]:
    """What held-out images show, and the novelty above which an image is unfamiliar."""
    result = evaluate(model, held_out)
    figures = {
        "images": len(held_out),
        "accuracy": result.accuracy,
        "threat": result.threat,
        "certified_accuracy": result.certified_accuracy,
    }
    # A few images understate the tail, so the limit moves out by what they cannot show.
    novelty = model.novelty(held_out.images.cpu().float(), result.scores)
    limit = novelty.quantile(_FAMILIAR_SHARE, interpolation="higher")
    record = {"held_out": figures, "temperature": fit_temperature(result.scores, held_out.labels)}
    return record, float(limit) * (1 + 5 / len(held_out)) + 1e-3
