"""The model as an attacker chooses to see it: the same decisions, with better gradients."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from preimage.attacks.approximations import eot
from preimage.auditing.gradients.repair import is_probability
from preimage.auditing.gradients.tracer import END, Repairs, Tracer
from preimage.targets.calls import Model, scores_in, scores_of

# Scores are rescaled to this spread, so that no attack depends on the model's own scale.
_SPREAD = 4.0


@dataclass(frozen=True)
class View:
    name: str
    call: Model
    root: nn.Module
    repairs: Repairs | None = None
    safe_batch: int = 1
    """A batch size at which every repair is known to find its place."""
    draws: int = 1
    is_probability: bool = False
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        scores: Tensor = eot(self._once, self.draws)(x) if self.draws > 1 else self._once(x)
        return scores

    def calibrated(self, x: Tensor) -> "View":
        raw = scores_of(self._raw, x).nan_to_num(0, 0, 0)
        view = replace(self, is_probability=is_probability(raw), scale=1.0)
        spread = float(view._as_logits(raw).nan_to_num(0, 0, 0).double().std(1).median())
        return replace(view, scale=_SPREAD / spread if spread > 0 else 1.0)

    def _raw(self, x: Tensor) -> Tensor:
        # Taps are slow, and without a gradient they matter only if the scores are read inside.
        if self.repairs is None or (self.repairs.scores == END and not x.requires_grad):
            return scores_in(self.call(x))
        run = Tracer(self.call, self.root, self.repairs)
        scores = run.run(x.clone())
        if run.is_whole or len(x) <= self.safe_batch:
            return scores
        # The model splits large batches itself, and its places then hold only a part.
        return torch.cat([self._raw(part) for part in x.split(self.safe_batch)])

    def _as_logits(self, scores: Tensor) -> Tensor:
        if self.is_probability:
            scores = (scores + torch.finfo(scores.dtype).tiny).log()
        # A class that is masked with −∞ stays out of reach without spoiling the arithmetic.
        lowest = scores.detach().nan_to_num(0, neginf=torch.inf).amin(1, keepdim=True)
        return scores.where(~scores.isneginf(), lowest - lowest.abs() - 10)

    def _once(self, x: Tensor) -> Tensor:
        return self._as_logits(self._raw(x)) * self.scale
