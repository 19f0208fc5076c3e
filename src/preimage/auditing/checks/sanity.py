"""What must be known about a model before any attack, and the input that must be refused."""

import pickle
import random

import numpy as np
import torch
from torch import Tensor, nn

from preimage.errors import Error, first_line, require
from preimage.targets.calls import Model, scores_of
from preimage.targets.model_state import same_draws

_REPEATS = 4
# A model that draws once a batch, from a few values, often repeats itself by chance.
_REPEATS_AFTER_A_DRAW = 60


def count_classes(model: Model, x: Tensor, y: Tensor) -> int:
    """Run the model on a few images `x`. `y` holds all the labels."""
    try:
        with same_draws():
            scores = scores_of(model, x)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"the model fails on images of shape {list(x.shape)}: {first_line(error)}"
        ) from error
    require(
        len(scores) == len(x), f"the model gave {len(scores)} rows of scores for {len(x)} images"
    )
    classes = scores.shape[1]
    require(
        int(y.max()) < classes,
        f"the labels run up to {int(y.max())}, but the model's classes are 0 to {classes - 1}",
    )
    return classes


def _random_states() -> bytes:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    tensors = [state.numpy() for state in (torch.get_rng_state(), *gpus)]
    return pickle.dumps((tensors, np.random.get_state(), random.getstate()))


def is_random(model: Model, x: Tensor) -> bool:
    # Noise added to an image brings it near a boundary, where even a model of bare labels wavers.
    points = torch.cat([x[: len(x) // 2], (x[len(x) // 2 :] + x[: len(x) - len(x) // 2]) / 2])
    before = _random_states()
    first = scores_of(model, points).nan_to_num(0, 0, 0)
    count = _REPEATS if _random_states() == before else _REPEATS_AFTER_A_DRAW
    # Kernels on a GPU differ by rounding from run to run.
    slack = 1e-4 * float(first.std()) if len(first) else 0
    repeats = (scores_of(model, points).nan_to_num(0, 0, 0) for _ in range(count))
    return any(bool(((again - first).abs() > slack).any()) for again in repeats)


def switched_off(model: nn.Module) -> list[str]:
    """Notes on what eval mode changes in a model that is in training mode."""
    if not (active := [(path, part) for path, part in model.named_modules() if part.training]):
        return []
    kinds = (nn.modules.dropout._DropoutNd, nn.RReLU)
    noisy = [path for path, part in active if isinstance(part, kinds) and getattr(part, "p", True)]
    note = "The model was in training mode, and was audited in eval mode"
    if noisy:
        return [f"{note}, which switched off the randomness of {', '.join(noisy[:8])}."]
    return [f"{note}, which switches off any randomness that depends on the mode."]


def is_near_chance(accuracy: float, classes: int) -> bool:
    return accuracy <= 1 / classes + 0.1 * (1 - 1 / classes)
