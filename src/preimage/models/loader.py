"""Loading a model, from a file or by a bundled name."""

import os
from pathlib import Path
from typing import Any

import torch

from preimage.atlas.model import AtlasClassifier
from preimage.atlas.smoothed import SmoothedAtlas
from preimage.data.pictures.preparation import Preparation
from preimage.errors import Error, first_line, require
from preimage.gan.model import GanClassifier
from preimage.inversion.classifier import InversionClassifier
from preimage.inversion.iterative import IterativeClassifier
from preimage.models.catalogue import BUNDLED, list_models
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.runtime.model_file import read_model

_KINDS: dict[str, type[AtlasClassifier | GanClassifier]] = {
    kind.kind: kind for kind in (AtlasClassifier, SmoothedAtlas, GanClassifier)
}


def load(
    model: PathLike = "mnist", *, device: str | torch.device = "cpu", **solver_settings: Any
) -> InversionClassifier:
    """Load a classifier.

    Args:
        model: A bundled model's name, or a model file.
        device: Where to put it.
        **solver_settings: For a GAN model: `solver` (`"fast"` or `"paper"`), `steps`, `starts`,
            `beta` and `seed`.

    Returns:
        The model, in eval mode.

    Raises:
        Error: The file is missing, damaged or of a later format, or a setting does not apply.
    """
    path = _locate(model)
    with torch.inference_mode(False):
        description, tensors = read_model(path)
        tensors = {name: tensor.float() for name, tensor in tensors.items()}
        try:
            if "preparation" in description:
                preparation = Preparation(**description["preparation"])
            else:  # Format 1.
                preparation = Preparation(description["input_shape"], description["digits"])
            loaded = _KINDS[description["generator"]].restore(
                description["settings"], tensors, description["classes"], preparation
            )
            loaded.unfamiliar_above = description["unfamiliar_above"]
            loaded.record = description["record"]
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise Error(f"{path} does not describe a model: {first_line(error)}") from error
        loaded.to(parse_device(device))
    if settings := {name: value for name, value in solver_settings.items() if value is not None}:
        if not isinstance(loaded, IterativeClassifier):
            raise Error(f"{model} is inverted exactly, so it takes no {' or '.join(settings)}")
        unknown = settings.keys() - {"solver", "steps", "starts", "beta", "seed"}
        require(not unknown, f"unknown setting {', '.join(sorted(unknown))}")
        loaded.configure(**settings)
    return loaded


def as_model(model: InversionClassifier | PathLike) -> InversionClassifier:
    return model if isinstance(model, InversionClassifier) else load(model)


def _locate(model: PathLike) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise Error(f"expected a preimage model, its name or its file, not {type(model).__name__}")
    names = [entry.name for entry in list_models()]
    if model in names:
        require(
            not os.path.isfile(model),
            f"{model!r} is both a bundled model and a file here: write ./{model} for the file",
        )
        return BUNDLED / f"{model}.safetensors"
    path = Path(model).expanduser()
    require(
        os.path.exists(path), f"found no model {model}: give a file, or one of {', '.join(names)}"
    )
    return path
