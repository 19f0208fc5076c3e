"""The defences by name."""

import inspect
from importlib import import_module
from typing import Any

import torch
from torch import nn

from preimage.errors import require
from preimage.zoo.build_context import BuildContext

# These train the classifier itself or replace it, so in a stack they come last.
_INNERMOST = (
    "undefended",
    "adversarial-training",
    "cascade",
    "distillation",
    "thermometer",
    "sap",
    "class-vae",
)
_NAMES = (
    *("undefended", "adversarial-training", "cascade", "distillation"),
    *("thermometer", "bit-depth", "jpeg", "lid"),
    *("crop", "total-variation", "quilting", "sap", "resize-pad"),
    *("pixel-defend", "defense-gan", "ae-gan", "class-vae"),
)


def names() -> list[str]:
    return list(_NAMES)


def is_name(name: str) -> bool:
    return all(part in _NAMES for part in name.split("+"))


def load(name: str, dataset: Any = "mnist", **settings: Any) -> nn.Module:
    """A defence around the zoo's own small network for `dataset`, ready to use.

    `dataset` is anything that `preimage.read` takes. Weights that are not bundled are trained on
    first use, and cached. `"jpeg+crop"` stacks defences, the first outermost.
    """
    return _build(name, BuildContext(dataset), settings)


def defend(name: str, classifier: nn.Module, data: Any, **settings: Any) -> nn.Module:
    """A defence around your own `classifier`, trained on `data` where it needs training.

    Your classifier is left as it is: a defence that trains it works on a copy.
    """
    require(isinstance(classifier, nn.Module), "the classifier must be a torch.nn.Module")
    return _build(name, BuildContext(data, classifier), settings)


def _build(name: str, context: BuildContext, settings: dict[str, Any]) -> nn.Module:
    require(
        is_name(name), f"unknown defence {name!r}: use {', '.join(_NAMES)}, or join them with +"
    )
    parts = name.split("+")
    for part in parts[:-1]:
        require(
            part not in _INNERMOST, f"{part} changes the classifier itself, so it must come last"
        )
    require("lid" not in parts[1:], "lid rejects inputs, so it must come first")
    builders = [import_module(f"preimage.zoo.{part.replace('-', '_')}").build for part in parts]
    takes = [list(inspect.signature(build).parameters)[2:] for build in builders]
    unknown = settings.keys() - {setting for taken in takes for setting in taken}
    require(not unknown, f"{name} has no setting {', '.join(sorted(unknown))}")
    with torch.inference_mode(False):
        model = context.classifier()
        for build, taken in zip(reversed(builders), reversed(takes), strict=True):
            model = build(
                context, model, **{key: settings[key] for key in taken if key in settings}
            )
    described: Any = model
    described.classes, described.preparation = list(context.classes), context.preparation
    return model.eval()
