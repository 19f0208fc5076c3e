"""Which encoder suits the data, and the size at which it needs the images."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

from preimage.atlas.settings import AtlasSettings
from preimage.atlas.training.defaults import is_two_tone
from preimage.data.augmentation import has_blank_border
from preimage.data.dataset import Data, StreamedData
from preimage.data.pictures.batches import typical_shape
from preimage.data.pictures.preparation import KEPT_PIXELS, REDUCED_PIXELS, Preparation
from preimage.data.reader import read
from preimage.data.validation import check_images
from preimage.errors import require
from preimage.runtime.kernels import nearest_other
from preimage.runtime.seeds import generator_for, seeded
from preimage.targets.hub_loader import is_pretrained
from preimage.threats import L2, Linf, Threat

PIXELS, ORTHOGONAL, INTERVAL = OWN_ENCODERS = "pixels", "orthogonal", "interval"
PRETRAINED = "hf:facebook/dinov2-small"

_PHOTO_SIDE, _MOST_HELD_VALUES = 224, 250_000_000
_QUERIES, _NEIGHBOURS = 500, 10_000
# Pixels serve while nearest neighbours close this share of the gap between guessing and 100%.
_SERVES_SHAPES, _SERVES_PHOTOS = 0.6, 0.9
# A network that starts from nothing needs this many images to overtake the pixels.
_LEAST_IMAGES, _LEAST_SIDE = 1000, 8
_NEIGHBOURS_AGREE = "of the images have a nearest neighbour of their own class"
_POOR_ACCURACY, _FEW_IN_A_CLASS = 0.7, 10
# The settings that only some encoders have.
_OWNERS = {
    "curve": [PIXELS],
    "sigma": [PRETRAINED],
    "scale": [ORTHOGONAL, INTERVAL],
    "clean_weight": [PIXELS, ORTHOGONAL, INTERVAL],
    "charts": [PIXELS, ORTHOGONAL, PRETRAINED],
    "rank": [PIXELS, ORTHOGONAL, PRETRAINED],
}


@dataclass(frozen=True)
class EncoderChoice:
    name: str
    reason: str

    @property
    def is_pretrained(self) -> bool:
        return self.name not in OWN_ENCODERS

    def check(self, threat: Threat | None, settings: AtlasSettings) -> None:
        """Raise `Error` if the encoder does not exist, or cannot take the threat or a setting."""
        require(
            not self.is_pretrained or is_pretrained(self.name),
            f"unknown encoder {self.name!r}: use {', '.join(OWN_ENCODERS)} or hf:NAME",
        )
        kind = Linf if self.name == INTERVAL else L2
        require(
            self.name == PIXELS or threat is None or isinstance(threat, kind),
            f"the encoder {self.name} trains for {kind.label} alone: "
            f"for {threat}, use the encoder {PIXELS}",
        )
        require(
            self.is_pretrained or threat is None or threat.radius > 0,
            "to train for a threat, its radius must be above 0; "
            f"only a pretrained encoder, such as {PRETRAINED}, has a plain form for l2:0",
        )
        for setting, owners in _OWNERS.items():
            is_own = (PRETRAINED if self.is_pretrained else self.name) in owners
            is_unset = getattr(settings, setting) is None
            require(is_own or is_unset, f"the encoder {self.name} has no setting {setting}")


def read_with_encoder(
    source: Any,
    encoder: str | None,
    threat: Threat | None,
    generator: str,
    given: dict[str, Any],
    **options: Any,
) -> tuple[Data, EncoderChoice]:
    """The training images at the size that their encoder needs, and that encoder.

    `given` holds the user's settings, and `options` go to `read`. `Data` stays as it is.
    """
    if generator != "atlas":
        require(encoder in (None, PIXELS), "only the atlas generator takes an encoder")
        encoder = PIXELS
    data = read(source, **options)
    may_be_reduced = abs(math.prod(data.images.shape[2:]) / REDUCED_PIXELS - 1) < 0.2
    is_final = isinstance(source, Data) or options.get("size") or options.get("digits")
    height, width = data.images.shape[2:]
    if may_be_reduced and not is_final and encoder not in OWN_ENCODERS:
        height, width = _source_size(source, data, options)
    if encoder is None:
        choice = _choose(data, height * width > KEPT_PIXELS, threat, given)
    else:
        choice = EncoderChoice(str(encoder), "you asked for it")
    if choice.is_pretrained and (height, width) != data.images.shape[2:]:
        size = (_PHOTO_SIDE,) * 2 if height * width > _PHOTO_SIDE**2 else (height, width)
        shape = (data.images.shape[1], *size)
        if data.names and len(data) * math.prod(shape) > _MOST_HELD_VALUES:
            large = replace(Preparation.suited_to(shape, size, False), bits=data.preparation.bits)
            return StreamedData(data.images, data.labels, data.classes, large, data.names), choice
        options["size"] = size
        data = read(source, **options)
    return data, choice


def _source_size(source: Any, data: Data, options: dict[str, Any]) -> tuple[int, ...]:
    if data.names:
        return typical_shape(data.names)[1:]
    options = options | {"reduce": False, "limit": 1}
    return tuple(read(source, **options).images.shape[2:])


def _choose(
    data: Data, is_large: bool, threat: Threat | None, given: dict[str, Any]
) -> EncoderChoice:
    is_box = isinstance(threat, Linf)
    trainable = [PIXELS, INTERVAL] if is_box else [PIXELS, ORTHOGONAL, PRETRAINED]
    for setting, owners in _OWNERS.items():
        fitting = [name for name in trainable if name in owners]
        if given.get(setting) is not None and len(fitting) == 1:
            return EncoderChoice(fitting[0], f"it has the setting {setting}")
    if is_box:
        return _choose_for_box(data)
    is_large &= given.get("clean_weight") is None  # A pretrained encoder has no such setting.
    if threat and not threat.radius and is_large:
        return EncoderChoice(PRETRAINED, "the images are large, and you asked for no proofs")
    if data.preparation.digits:
        return EncoderChoice(PIXELS, "the images are centred characters")
    if min(data.images.shape[2:]) < _LEAST_SIDE and not is_large:
        return EncoderChoice(PIXELS, "the images are too small for any other")
    accuracy, skill, is_framed = _nearest_neighbours(data)
    finding = f"{accuracy:.0%} {_NEIGHBOURS_AGREE}"
    can_be_photos = is_large and data.images.shape[1] in (1, 3)
    if skill >= (_SERVES_PHOTOS if can_be_photos and not is_framed else _SERVES_SHAPES):
        return EncoderChoice(PIXELS, f"pixels serve well: {finding}")
    if can_be_photos:
        return EncoderChoice(PRETRAINED, f"the images are large, and in pixels only {finding}")
    if len(data) < _LEAST_IMAGES:
        return EncoderChoice(PIXELS, f"{len(data)} small images are too few to train a network on")
    return EncoderChoice(ORTHOGONAL, f"the images are small, and in pixels only {finding}")


def _choose_for_box(data: Data) -> EncoderChoice:
    if min(data.images.shape[2:]) < _LEAST_SIDE:
        return EncoderChoice(PIXELS, "the images are too small for any other")
    if len(data) < _LEAST_IMAGES:
        return EncoderChoice(PIXELS, f"{len(data)} images are too few to train a network on")
    with seeded("two tones"):
        if not is_two_tone(data.images.flatten(1)):
            return EncoderChoice(INTERVAL, "the threat is L∞, and the images have many greys")
    accuracy, skill, _ = _nearest_neighbours(data)
    if skill >= _SERVES_SHAPES:
        return EncoderChoice(PIXELS, "the images are aligned shapes in two tones")
    return EncoderChoice(INTERVAL, f"in pixels only {accuracy:.0%} {_NEIGHBOURS_AGREE}")


def _nearest_neighbours(data: Data) -> tuple[float, float, bool]:
    """Their accuracy, its share of the way from chance to 1, and whether the border is blank."""
    count = min(_NEIGHBOURS, 50_000_000 // data.images.shape[1:].numel())
    chosen = torch.randperm(len(data), generator=generator_for("neighbours"))[: max(count, 2)]
    images, labels = (
        check_images(data.images.detach()[chosen]).float().cpu(),
        data.labels.cpu()[chosen],
    )
    if math.prod(images.shape[2:]) > KEPT_PIXELS:
        images = functional.adaptive_avg_pool2d(images, math.isqrt(REDUCED_PIXELS))
    nearest = nearest_other(images[:_QUERIES].flatten(1), images.flatten(1))[1]
    accuracy = float((labels[nearest] == labels[:_QUERIES]).float().mean())
    chance = float((labels.bincount() / len(labels)).square().sum())
    return (
        accuracy,
        (accuracy - chance) / max(1 - chance, 1e-9),
        has_blank_border(images[:_QUERIES]),
    )


def advice(choice: EncoderChoice, data: Data, threat: Threat, accuracy: float) -> str | None:
    """If the held-out `accuracy` is poor, its likely cause and the thing to try."""
    counts = data.labels.bincount()
    guessed = int(counts.max()) / len(data)
    if accuracy >= max(_POOR_ACCURACY, (1 + guessed) / 2 if guessed < 0.75 else guessed):
        return None
    if (typical := int(counts.median())) < _FEW_IN_A_CLASS:
        cause = f"a class has only about {typical} images: add more"
    elif choice.name == PIXELS and not isinstance(threat, L2):
        cause = (
            f"{threat} is large, or pixels suit these images badly: try a smaller or an L2 threat"
        )
    elif choice.name == PIXELS:
        better = ORTHOGONAL if len(data) >= _LEAST_IMAGES else PRETRAINED
        cause = f"distance in pixels is a poor guide to these classes: try --encoder {better}"
    elif choice.name == INTERVAL:
        cause = f"proofs for {threat} leave the network little room: try more --epochs, or L2"
    elif choice.name == ORTHOGONAL:
        cause = f"the network has learned too little: try more --epochs, or --encoder {PRETRAINED}"
    elif threat.radius:
        cause = f"the noise for {threat} hides the classes: try a smaller radius, or l2:0"
    else:
        cause = f"the pretrained features miss these classes: try --encoder {ORTHOGONAL}"
    return f"The accuracy is poor. The likely cause is that {cause}."
