"""Whether the model is random, and whether it is a function of one image at all."""

import pickle
import random

import numpy as np
import torch
from torch import Tensor, nn

from preimage.attacks.referee import Referee
from preimage.targets.calls import Model, scores_of
from preimage.targets.criterion import is_right
from preimage.targets.model_state import same_draws
from preimage.targets.target import Target

_REPEATS = 3
# A model that draws once a batch, from a few values, often repeats itself by chance.
_REPEATS_AFTER_A_DRAW = 60
_RANDOM_REPEATS = 12
# Quantised and half-precision models differ with the batch too, by far less than this.
_TOLERANCE = 0.15


def probe_points(x: Tensor) -> Tensor:
    """Half are blends, which lie near a boundary, where even a model of bare labels wavers."""
    return torch.cat([x, (x + x.roll(1, 0)) / 2])


def _random_states() -> bytes:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    tensors = [state.numpy() for state in (torch.get_rng_state(), *gpus)]
    return pickle.dumps((tensors, np.random.get_state(), random.getstate()))


def is_random(model: Model, points: Tensor) -> bool:
    before = _random_states()
    first = scores_of(model, points).nan_to_num(0, 0, 0)
    count = _REPEATS if _random_states() == before else _REPEATS_AFTER_A_DRAW
    # Kernels on a GPU differ by rounding from run to run.
    slack = 1e-4 * float(first.std())
    repeats = (scores_of(model, points).nan_to_num(0, 0, 0) for _ in range(count))
    return any(bool(((again - first).abs() > slack).any()) for again in repeats)


def answers(target: Target, points: Tensor, draws: int, call: Model | None = None) -> Tensor:
    """`[2, N, classes + 1]`: the scores' and the rejections' means, and their standard errors."""
    with same_draws(), torch.no_grad():
        runs = torch.stack(
            [
                torch.cat([scores_of(call or target, points), target.rejects(points)[:, None]], 1)
                for _ in range(1 if draws == 1 else _RANDOM_REPEATS)
            ]
        )
    runs = runs.nan_to_num(0, 0, 0).float()
    return torch.stack([runs.mean(0), runs.std(0, correction=0) / len(runs) ** 0.5]).cpu()


def differs(first: Tensor, second: Tensor, tolerance: float = _TOLERANCE) -> Tensor:
    """bool `[N]`: where two `answers` differ by more than chance and that share of the spread."""
    slack = tolerance * first[0, :, :-1].std(1).median().expand(first.shape[2]).clone()
    slack[-1] = 0.25
    return ((first[0] - second[0]).abs() > slack + 5 * (first[1] + second[1])).any(1)


def find_dependence(target: Target, points: Tensor, draws: int) -> str | None:
    """What the model's answers depend on besides the image, if a few probes show it."""
    noise = torch.rand_like(points) * torch.rand_like(points[:, :, :1, :1])

    def among_noise(x: Tensor) -> Tensor:
        return target(torch.stack([x, noise], 1).flatten(0, 1))[::2]

    def after_noise(x: Tensor) -> Tensor:
        target(noise)
        return target(x)

    usual = answers(target, points, draws)
    for cause, call in [
        ("earlier calls", after_noise),
        ("the rest of its batch", among_noise),
        ("the rest of its batch", lambda x: torch.cat([target(one) for one in x.split(1)])),
    ]:
        # One change of label may be rounding.
        if differs(usual, answers(target, points, draws, call)).sum() > 1:
            return cause
    return None


def count_unstable(target: Target, referee: Referee, points: Tensor, seen: Tensor) -> int:
    """How many images are answered otherwise by the model as it was before the attacks.

    `points` are the attacked images and then the clean ones, and `seen` their `answers` after the
    attacks. Here the attacked ones come first and alone, as from a real attacker.
    """
    count = len(referee.x)
    with target.without_memory():
        fresh = answers(target, points[:count].flip(0), referee.draws).flip(1)
    is_unstable = differs(seen[:, :count], fresh)
    if referee.draws == 1:
        # An example that fooled the model once must still do so, unless it is on the boundary.
        scores, y = fresh[0, :, :-1], referee.y.cpu()
        top = scores.topk(2).values
        is_clear = top[:, 0] - top[:, 1] > _TOLERANCE * scores.std(1).median()
        is_broken = (referee.accuracy < referee.clean * referee.accepted).cpu()
        is_unstable |= is_broken & is_clear & is_right(scores.argmax(1), y)
    return int(is_unstable.sum())


def switched_off(model: nn.Module) -> list[str]:
    """Notes on what eval mode changes in a model that is in training mode."""
    modules = model.named_modules()
    active = [(path, part) for path, part in modules if getattr(part, "training", False)]
    # An exported or traced graph has the flag, but no mode.
    if not active or isinstance(model, torch.fx.GraphModule):
        return []
    kinds = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.RReLU)
    noisy = [path for path, part in active if isinstance(part, kinds) and getattr(part, "p", True)]
    note = "The model was in training mode, and was audited in eval mode"
    if noisy:
        return [f"{note}, which switched off the randomness of {', '.join(noisy[:8])}."]
    return [f"{note}, which switches off any randomness that depends on the mode."]
