"""The guard against catastrophic overfitting (Wong et al., 2020), and against collapse."""

import copy
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from preimage.attacks.gradient import margin_pgd
from preimage.data.dataset import Data
from preimage.targets.calls import scores_of
from preimage.threats import Threat

_CHECKS = 12
_CHECK_STEPS = 20
_MOST_DOUBLINGS = 3


@dataclass
class History:
    accuracies: list[float] = field(default_factory=list)
    """At each check, under attack or noise; −1 where all got the same label."""
    overfits: int = 0
    collapses: int = 0


class Guard(nn.Module):
    """A network beside its best weights so far. As one module, they share a checkpoint."""

    def __init__(
        self, network: nn.Module, held_out: Data, threat: Threat | None, batch_size: int
    ) -> None:
        super().__init__()
        self.network, self.best = network, copy.deepcopy(network).requires_grad_(False)
        self.held_out, self.threat, self.batch_size = held_out, threat, batch_size
        self.history = History()

    def get_extra_state(self) -> dict[str, Any]:
        return asdict(self.history)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.history = History(**state)

    @property
    def step_factor(self) -> int:
        """Overfitting shows that the training attack was too short."""
        return 1 << min(self.history.overfits, _MOST_DOUBLINGS)

    def review(self, done: float) -> float:
        """Check if a check is due, and go back to the best weights after a sharp fall.

        Returns a factor on the learning rate, which each collapse halves.
        """
        if len(self.history.accuracies) <= done * _CHECKS:
            accuracy, best, noise = self._check()
            if accuracy < 0 <= best:
                self.history.collapses += 1
                self._go_back()
            elif accuracy < min(best * 2 / 3, best - 3 * noise):
                self.history.overfits += 1
                self._go_back()
        return 0.5 ** min(self.history.collapses, _MOST_DOUBLINGS)

    def finish(self) -> None:
        """Keep the last weights, unless earlier ones were better by more than chance."""
        accuracy, best, noise = self._check()
        if accuracy < best - noise:
            self._go_back()

    def _go_back(self) -> None:
        self.network.load_state_dict(self.best.state_dict())

    def _check(self) -> tuple[float, float, float]:
        """The accuracy now, the best so far, and the standard error of the best."""
        self.history.accuracies.append(accuracy := self._accuracy())
        if accuracy == (best := max(self.history.accuracies)):
            self.best.load_state_dict(self.network.state_dict())
        count = len(self.held_out)
        return accuracy, best, math.sqrt(max(best * (1 - best), 1 / count) / count)

    def _accuracy(self) -> float:
        network, data = self.network.eval(), self.held_out
        x, y = (part.to(next(network.parameters()).device) for part in (data.images, data.labels))
        labels = scores_of(network, x, self.batch_size).argmax(1)
        survives = labels == y
        if self.threat:
            batches = zip(x.split(self.batch_size), y.split(self.batch_size), strict=True)
            found = [
                margin_pgd(network, *batch, self.threat, steps=_CHECK_STEPS) for batch in batches
            ]
            survives &= scores_of(network, torch.cat(found), self.batch_size).argmax(1) == y
        network.train()
        is_constant = len(labels.unique()) == 1 < len(y.unique())
        return -1.0 if is_constant else float(survives.float().mean())
