"""The vote of any classifier under Gaussian noise, and what can be proved about it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from preimage.certificate import Certificate
from preimage.errors import require
from preimage.runtime import deadline
from preimage.runtime.kernels import full_precision
from preimage.smoothing import bounds
from preimage.threats import L2, Threat

Scorer = Callable[[Tensor], Tensor]
"""From images `[N, C, H, W]` to scores `[N, classes]`, each row from its own image alone."""

_MOST_DRAWS = 10_000_000
_BATCH_VALUES = 4_700_000
# Only these draws keep a graph, which bounds the memory of a backward pass.
_SOFT_DRAWS = 4
_FIRST_CHECK = 16


@dataclass(frozen=True)
class Vote:
    """Its noise comes from PyTorch's global generator, fresh for each image and each call."""

    sigma: float
    draws: int = 32
    """Of a prediction, and to choose the class that a proof is about."""
    radius_draws: int = 1000
    """To find the largest radius."""
    max_draws: int = 2000
    """The most to prove a given radius. The test stops as soon as it knows."""
    confidence: float = 0.999

    def __post_init__(self) -> None:
        is_valid = isinstance(self.sigma, int | float) and 0 < self.sigma < math.inf
        require(is_valid, f"sigma must be a number above 0, not {self.sigma!r}")
        for name in ("draws", "radius_draws", "max_draws"):
            is_valid = isinstance(count := getattr(self, name), int) and 0 < count <= _MOST_DRAWS
            require(is_valid, f"{name} must be a whole number from 1 to {_MOST_DRAWS:,}")
        is_valid = isinstance(self.confidence, float) and 0.5 <= self.confidence < 1
        require(is_valid, f"confidence must be 0.5 or more, and below 1, not {self.confidence!r}")

    def noisy_outputs(
        self, scorer: Scorer, x: Tensor, draws: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Batch by batch, which of `x` were drawn, and their outputs."""
        size = max(1, min(_BATCH_VALUES // x.shape[1:].numel(), 1024))
        # One empty batch would not tell the number of classes.
        source = x if len(x) else x.new_zeros(1, *x.shape[1:])
        for start in range(0, total := max(len(x) * draws, 1), size):
            rows = torch.arange(start, min(start + size, total), device=x.device) // draws
            clean = source.index_select(0, rows)
            with full_precision(x.device):
                scores = scorer(torch.randn_like(clean).mul_(self.sigma).add_(clean))
            yield (rows, scores) if len(x) else (rows[:0], scores[:0])
            deadline.check()

    @torch.no_grad()
    def counts(self, scorer: Scorer, x: Tensor, draws: int) -> Tensor:
        """`[N, classes]`: how many of `draws` noisy copies of each image each class wins."""
        counts = None
        for rows, scores in self.noisy_outputs(scorer, x, draws):
            counts = rows.new_zeros(len(x), scores.shape[1]) if counts is None else counts
            counts.index_put_((rows, scores.argmax(1)), torch.ones_like(rows), accumulate=True)
        assert counts is not None
        return counts

    def scores(self, scorer: Scorer, x: Tensor) -> Tensor:
        """`[N, classes]`: the log of each class's share of the votes."""
        soft_draws = min(self.draws, _SOFT_DRAWS)
        parts = [scores for _, scores in self.noisy_outputs(scorer, x, soft_draws)]
        scores = torch.cat(parts).unflatten(0, (len(x), soft_draws))
        more = self.draws - soft_draws
        return self.tally(scores, self.counts(scorer, x, more) if more else 0)

    @staticmethod
    def tally(scores: Tensor, counts: Tensor | int = 0) -> Tensor:
        """The log shares of the votes of `scores [N, draws, classes]`, and of `counts` more.

        The mean softmax splits half a vote more, which breaks ties and carries the gradient.
        """
        winners = scores.argmax(2, keepdim=True)
        is_winner = winners == torch.arange(scores.shape[2], device=scores.device)
        soft = scores.log_softmax(2).logsumexp(1) - math.log(2 * scores.shape[1])
        return (
            torch.stack([(is_winner.sum(1) + counts).to(soft).log(), soft])
            .logsumexp(0)
            .log_softmax(1)
        )

    def predict(self, scorer: Scorer, x: Tensor) -> Tensor:
        """`[N]`: the most probable class at this confidence, or −1 where the vote is too close."""
        counts = self.counts(scorer, x, self.draws)
        return counts.argmax(1).where(bounds.has_clear_lead(counts, 1 - self.confidence), -1)

    def certificate(
        self, scorer: Scorer, x: Tensor, threat: str | Threat, labels: Tensor | None = None
    ) -> Certificate:
        """For a threat, or a bare norm. `labels` must not come from the draws made here."""
        require(proves(threat), f"smoothing proves L2 alone, not {threat}")
        if labels is None:
            labels = self.counts(scorer, x, self.draws).argmax(1)
        labels = labels.to(x.device)
        if ":" in str(threat):
            radii = self._test(scorer, x, labels, Threat.parse(threat).radius)
        else:
            hits = self._hits(scorer, x, labels, self.radius_draws)
            radii = bounds.proved_radius(hits, self.radius_draws, 1 - self.confidence, self.sigma)
        radii = radii.float().to(x.device)
        return Certificate(labels, radii > 0, radii, L2.norm, confidence=self.confidence)

    def _hits(self, scorer: Scorer, x: Tensor, labels: Tensor, draws: int) -> Tensor:
        return self.counts(scorer, x, draws).gather(1, labels[:, None])[:, 0].cpu()

    def _test(self, scorer: Scorer, x: Tensor, labels: Tensor, radius: float) -> Tensor:
        """`[N]`: `radius`, or a little more, where it is proved, and else 0."""
        share = (1 + math.erf(radius / self.sigma / math.sqrt(2))) / 2
        looks = bounds.looks(share, 1 - self.confidence, self.max_draws)
        radii, hits = torch.zeros(len(x)).double(), torch.zeros(len(x)).long()
        if not looks:
            return radii
        left, drawn, risk = torch.arange(len(x)), 0, (1 - self.confidence) / len(looks)
        for draws in sorted({min(_FIRST_CHECK, looks[0]), *looks}):
            hits[left] += self._hits(scorer, x[left], labels[left], draws - drawn)
            drawn = draws
            if draws in looks:
                found = bounds.proved_radius(hits[left], draws, risk, self.sigma)
                radii[left] = found * (found > radius)
            is_futile = bounds.is_futile(hits[left], draws, share, risk, looks[-1])
            if not len(left := left[(radii[left] == 0) & ~is_futile]):
                break
        return radii


def proves(threat: str | Threat) -> bool:
    return Threat.kind(str(threat).partition(":")[0]) is L2
