"""`train`: from labelled images to a classifier that has been measured on held-out ones."""

import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from preimage.atlas.model import AtlasClassifier
from preimage.atlas.novelty import PixelNovelty
from preimage.atlas.proofs import PROVERS
from preimage.atlas.settings import AtlasSettings
from preimage.atlas.smoothed import SmoothedAtlas
from preimage.atlas.training.interval_trainer import train_interval
from preimage.atlas.training.orthogonal_trainer import train_orthogonal
from preimage.atlas.training.pretrained_trainer import PretrainedTrainer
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
from preimage.models.encoder_choice import (
    INTERVAL,
    ORTHOGONAL,
    PIXELS,
    EncoderChoice,
    advice,
    read_with_encoder,
)
from preimage.models.evaluation import evaluate
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run
from preimage.threats import Threat

_TRAINERS = {PIXELS: train_atlas, ORTHOGONAL: train_orthogonal, INTERVAL: train_interval}
_MAX_HELD_OUT = 3000
_FAMILIAR_SHARE, _NOVELTY_IMAGES = 0.995, 3000
# Below this many images, each one counts: the atlas is trained again with the held-out ones.
_REFIT_BELOW = 10_000
_SMOOTHED_IMAGES, _SMOOTHED_DRAWS = 25, 120


def train(
    data: Any,
    threat: str | Threat | None = None,
    *,
    encoder: str | EncoderChoice | None = None,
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
        data: Anything that `read` takes. `Data` keeps the size that it was read at.
        threat: What an atlas is trained to be proved safe within; by default an L2 margin.
        encoder: `pixels`, `orthogonal`, `interval` or `hf:NAME`. By default the data decides.
        generator: `atlas` or `gan`.
        seed: Of every random choice.
        preset: A GAN's starting settings, `default` or `paper`.
        checkpoints: A folder, from which a stopped run goes on when it is called again.
        progress: Whether to show a progress bar, the choice of encoder, and any advice.
        device: Where to train.
        settings: Fields of `AtlasSettings` or `GanSettings`.

    Returns:
        The model. `model.record["held_out"]` has its figures on images kept out of training.

    Raises:
        Error: The data or a setting is not valid, or the generator cannot train for the threat.
    """
    chosen = _settings(generator, preset, settings)
    parsed = None if threat is None else Threat.parse(threat)
    require(not parsed or generator == "atlas", "only the atlas generator trains for a threat")
    trainable = [kind for kind, prover in PROVERS.items() if prover.is_trainable]
    require(
        not parsed or type(parsed) in trainable,
        f"an atlas cannot be trained for {parsed}: train for "
        f"{' or '.join(kind.norm for kind in trainable)}, then evaluate at {parsed}",
    )
    if isinstance(encoder, EncoderChoice):
        data, choice = read(data), encoder
    else:
        data, choice = read_with_encoder(data, encoder, parsed, generator, settings)
    data = replace(data, images=check_images(data.images.detach()), labels=data.labels.cpu())
    require(len(data.classes) >= 2, f"training needs 2 classes or more, not {list(data.classes)}")
    empty = (data.labels.bincount(minlength=len(data.classes)) == 0).nonzero()[:, 0].tolist()
    require(not empty, f"there is no training image of {[data.classes[i] for i in empty[:10]]}")
    where, folder = parse_device(device), None if checkpoints is None else Path(checkpoints)
    if isinstance(chosen, AtlasSettings):
        choice.check(parsed, chosen)
        if progress:
            print(f"The encoder is {choice.name}, since {choice.reason}.", file=sys.stderr)

    def prepared(part: Data) -> tuple[Data, Run]:
        run = Run(seed, digest(part.images, part.labels), folder, progress=progress)
        return replace(
            part, images=part.images.float().to(where), labels=part.labels.to(where)
        ), run

    def fit_to(part: Data, is_trial: bool) -> InversionClassifier:
        part, run = prepared(part)
        model: InversionClassifier
        if isinstance(chosen, AtlasSettings):
            model = _TRAINERS[choice.name](part, parsed, chosen, replace(run, is_trial=is_trial))
            if choice.name != PIXELS:
                x = part.sample(_NOVELTY_IMAGES, seed).images
                with seeded(seed, "novelty"):
                    model.pixel_novelty = PixelNovelty.fitted(x, -model(x).amax(1))
        else:
            model = GanClassifier(chosen, part.classes, part.preparation)
            networks = train_gan(part.images, part.labels, len(part.classes), chosen, run)
            model.generator, model.encoder = networks
            model.record = {"settings": asdict(chosen), "threat": None}
        # Float16 halves the file. Rounding now makes the saved model the measured one.
        model.load_state_dict({name: w.half() for name, w in model.state_dict().items()})
        return model.requires_grad_(False).to(where).eval()

    is_held = data.held_out(min(_MAX_HELD_OUT, max(1, len(data) // 6)), seed)
    held_out, found = data.take(is_held), None
    model: InversionClassifier
    with torch.inference_mode(False), torch.autocast(where.type, enabled=False):
        if isinstance(chosen, AtlasSettings) and choice.is_pretrained:
            placed, run = prepared(data)
            trainer = PretrainedTrainer(choice.name, placed, parsed, chosen, run)
            if len(held_out):
                first = trainer.fit((~is_held).nonzero()[:, 0].to(where))
                scores, novelty = trainer.measure(first, is_held.nonzero()[:, 0].to(where))
                found = _Measures(
                    scores.cpu(), novelty.cpu(), _sample_proofs(first, held_out, seed)
                )
            model = trainer.fit(torch.arange(len(data), device=where))
        else:
            refits = generator == "atlas" and len(data) < _REFIT_BELOW and len(held_out) > 0
            model = fit_to(data.take(~is_held), refits)
            found = _measure(model, held_out) if len(held_out) else None
            if refits:
                model = fit_to(data, False)
    model.record.update(held_out=None, seed=seed, images=len(data))
    if found:
        _record(model, found, held_out.labels)
    if generator == "atlas":
        model.record["encoder"] = asdict(choice)
        figures, aim = model.record["held_out"], Threat.parse(model.record["threat"])
        model.record["advice"] = figures and advice(choice, data, aim, figures["accuracy"])
        if progress and model.record["advice"]:
            print(model.record["advice"], file=sys.stderr)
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


class _Measures(NamedTuple):
    """Of held-out images."""

    scores: Tensor
    novelty: Tensor
    proofs: dict[str, Any]


def _measure(model: InversionClassifier, held_out: Data) -> _Measures:
    result = evaluate(model, held_out)
    novelty = model.novelty(held_out.images.cpu().float(), result.scores)
    return _Measures(result.scores, novelty, {"certified_accuracy": result.certified_accuracy})


def _sample_proofs(model: AtlasClassifier, held_out: Data, seed: int) -> dict[str, Any]:
    """Proofs by smoothing are slow, so a few images get a few draws."""
    if not isinstance(model, SmoothedAtlas):
        return {"certified_accuracy": None}
    sample, threat = held_out.sample(_SMOOTHED_IMAGES, seed), model.record["threat"]
    x = sample.pixels(torch.arange(len(sample))).float().to(model.device)
    labels = sample.labels.to(model.device)
    with seeded(seed, "held out"):
        vote = replace(model.vote, max_draws=_SMOOTHED_DRAWS)
        # The true class needs no draws to be chosen.
        proved = vote.certificate(model.plain_scores, x, threat, labels).proved
    return {"certified_accuracy": int(proved.sum()) / len(x), "certified_images": len(x)}


def _record(model: InversionClassifier, found: _Measures, labels: Tensor) -> None:
    """Note the figures, and the novelty above which an image is unfamiliar."""
    count = len(labels)
    model.record["held_out"] = {
        "images": count,
        "accuracy": int((found.scores.argmax(1) == labels).sum()) / count,
        "threat": model.record["threat"],
        "confidence": model.confidence,
        **found.proofs,
    }
    model.record["temperature"] = fit_temperature(found.scores, labels)
    # A few images understate the tail, so the limit moves out by what they cannot show.
    limit = found.novelty.quantile(_FAMILIAR_SHARE, interpolation="higher")
    model.unfamiliar_above = float(limit) * (1 + 5 / count) + 1e-3
