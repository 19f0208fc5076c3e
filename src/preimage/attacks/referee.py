"""The one judge of every attack."""

import torch
from torch import Tensor

from preimage.protocols import Rejects
from preimage.targets.calls import Model, checked, scores_of
from preimage.threats import Threat


class Referee:
    """Projects each candidate into the threat, runs the untouched model, and keeps the worst case.

    For a random model, set `draws`: an image's accuracy is then a mean over that many runs.
    """

    def __init__(
        self,
        model: Model,
        x: Tensor,
        y: Tensor,
        threat: str | Threat,
        *,
        draws: int = 1,
        batch_size: int = 256,
    ) -> None:
        self.model, self.draws, self.batch_size = model, draws, batch_size
        self.x, self.y, self.threat = checked(x, y, threat)
        self.adversarials = self.x.clone()
        """The worst candidate so far; the clean image until one does better."""
        self.clean = self.measure(self.x, self.y, forgive_rejected=False)
        """`[N]`, the accuracy on each clean image."""
        self.accuracy = self.clean.clone()
        """`[N]`, on the adversarials, over the draws that chose them."""
        self.attacks: list[str | None] = [None] * len(self.x)
        """The attack behind each adversarial."""

    @property
    def survivors(self) -> Tensor:
        """The indices of the images that are worth more attacks."""
        return (self.accuracy > (0 if self.draws == 1 else 0.02)).nonzero()[:, 0]

    def measure(
        self, x: Tensor, y: Tensor, *, forgive_rejected: bool = True, draws: int | None = None
    ) -> Tensor:
        """`[N]`: the share of runs in which the model is right about x, or rejects it."""
        total = torch.zeros(len(x), device=x.device)
        for _ in range((draws or self.draws) if len(x) else 0):
            scores = scores_of(self.model, x, self.batch_size)
            is_right = (scores.argmax(1) == y) & ~scores.isnan().any(1)
            total += is_right | self.rejected(x) if forgive_rejected else is_right
        return total / (draws or self.draws)

    def rejected(self, x: Tensor) -> Tensor:
        if not isinstance(self.model, Rejects):
            return torch.zeros(len(x), dtype=torch.bool, device=x.device)
        with torch.no_grad():
            return torch.cat(
                [self.model.rejects(part.clone()) for part in x.split(self.batch_size)]
            )

    def judge(self, attack: str, candidates: Tensor, index: Tensor | None = None) -> Tensor:
        """Take the candidates for the images at `index`. Returns the accuracy `[N]` on them."""
        index = torch.arange(len(self.x), device=self.x.device) if index is None else index
        x = self.x[index]
        candidates = candidates.detach().to(x)
        candidates = self.threat.project(candidates.where(candidates.isfinite(), x), x)
        accuracy = self.measure(candidates, self.y[index])
        is_worse = accuracy < self.accuracy[index]
        self.accuracy[index[is_worse]] = accuracy[is_worse]
        self.adversarials[index[is_worse]] = candidates[is_worse]
        for position in index[is_worse].tolist():
            self.attacks[position] = attack
        return accuracy

    def outcomes(self) -> Tensor:
        """`[N]`: the accuracy that is left. For a random model it comes from fresh draws, since
        those that chose a candidate flatter it.
        """
        if self.draws == 1:
            return self.accuracy.clone()
        attacked = torch.tensor([name is not None for name in self.attacks], device=self.x.device)
        fresh = torch.empty_like(self.accuracy)
        for group, forgive in ((attacked, True), (~attacked, False)):
            fresh[group] = self.measure(
                self.adversarials[group], self.y[group], forgive_rejected=forgive
            )
        return fresh

    @property
    def robust_accuracy(self) -> float:
        return float(self.outcomes().mean())
