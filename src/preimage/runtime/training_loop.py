"""The one training loop: seeded batches, a progress bar, and checkpoints to resume from."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from preimage.errors import Error
from preimage.runtime.files import writing
from preimage.runtime.progress import track
from preimage.runtime.seeds import derive_seed, generator_for, seeded

_SECONDS_BETWEEN_CHECKPOINTS = 20

Step = Callable[[Tensor, float], Tensor]
"""Takes a batch's indices and the fraction of training done; updates; returns the loss."""


@dataclass(frozen=True)
class Run:
    """What the stages of one training share.

    `identity` stands for the data and for every setting so far, so that a checkpoint is only
    ever resumed by the run that wrote it.
    """

    seed: int = 0
    identity: str = ""
    checkpoints: Path | None = None
    progress: bool = False
    is_trial: bool = False
    """Whether the model is only to be measured on held-out images, and then trained again."""

    def including(self, *settings: object) -> "Run":
        return replace(self, identity=f"{derive_seed(self.identity, self.seed, settings):08x}")


def fit(
    stage: str,
    step: Step,
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    *,
    examples: int,
    batch_size: int,
    steps: int,
    run: Run,
) -> None:
    """Call `step` on `steps` shuffled batches. A resumed run ends with the same weights."""
    path = run.checkpoints / f"{stage}-{run.identity}.pt" if run.checkpoints else None
    parts: list[Any] = [module, *optimizers]
    first = _resume(path, parts) if path and path.exists() else 0
    batches = max(1, examples // batch_size)
    saved = time.monotonic()
    with torch.inference_mode(False), torch.enable_grad():
        for index in track(range(first, steps), stage, show=run.progress):
            epoch, batch = divmod(index, batches)
            if batch == 0 or index == first:
                order = torch.randperm(examples, generator=generator_for(run.seed, stage, epoch))
            with seeded(run.seed, stage, "step", index):
                loss = step(order[batch * batch_size :][:batch_size], index / steps)
            if not loss.isfinite():
                raise Error(f"training diverged at step {index + 1} of the {stage} stage")
            is_due = time.monotonic() - saved >= _SECONDS_BETWEEN_CHECKPOINTS or index + 1 == steps
            if path and is_due:
                with writing(path) as file:
                    torch.save({"done": index + 1, "parts": [p.state_dict() for p in parts]}, file)
                saved = time.monotonic()


def _resume(path: Path, parts: Sequence[Any]) -> int:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        for part, saved in zip(parts, state["parts"], strict=True):
            part.load_state_dict(saved)
        return int(state["done"])
    except Exception as error:
        raise Error(f"the checkpoint {path} is damaged: delete it to start over") from error


def adam(
    parameters: Iterable[Any], rate: float, betas: tuple[float, float] = (0.9, 0.99)
) -> Optimizer:
    return torch.optim.Adam(parameters, rate, betas, fused=True)


def set_rate(optimizer: Optimizer, factor: float) -> None:
    """Make each rate `factor` times what it first was."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * factor


def descend(optimizer: Optimizer, loss: Tensor, rate_factor: float = 1.0) -> Tensor:
    """One update of the optimizer's own parameters, at `rate_factor` times their first rate."""
    set_rate(optimizer, rate_factor)
    optimizer.zero_grad()
    loss.backward(inputs=[p for group in optimizer.param_groups for p in group["params"]])
    optimizer.step()
    return loss.detach()


def one_cycle(done: float, warm_up: float = 0.05) -> float:
    """A rate factor that rises to 1, then falls to 0 along a cosine."""
    if done < warm_up:
        return 0.04 + 0.96 * done / warm_up
    return (1 + math.cos(math.pi * (done - warm_up) / (1 - warm_up))) / 2


def steps_for(epochs: float, examples: int, batch_size: int) -> int:
    return math.ceil(epochs * max(1, examples // batch_size))
