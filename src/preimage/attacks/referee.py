"""The one judge of every attack."""

import math

import torch
from torch import Tensor

from preimage.targets.calls import Model, checked, rejections, scores_of
from preimage.targets.criterion import is_right
from preimage.threats import Spatial, Threat, per_image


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
        self.clean = self.measure(self.x, self.y, rejection=None)
        """`[N]`, the accuracy on each clean image."""
        self.accepted = 1 - self.rejected(self.x).float()
        """`[N]`. A clean image that the detector rejects is not answered, so it earns nothing."""
        self.accuracy = self.clean * self.accepted
        """`[N]`, on the adversarials, over the draws that chose them."""
        self.attacks: list[str | None] = [None] * len(self.x)
        """The attack behind each adversarial."""
        self.distances = torch.where(self.accuracy.cpu() < 0.5, 0, torch.inf).double()
        """`[N]`, the least change that was seen to fool the model, inside the threat or not."""
        self.enough = 0 if draws == 1 else 0.02
        """At this accuracy, an image needs no more attacks."""
        self.closest = self.x.clone()
        """The points at those distances."""
        self._closest_attacks = self.attacks.copy()

    @property
    def survivors(self) -> Tensor:
        """The indices of the images that are worth more attacks."""
        return (self.accuracy > self.enough).nonzero()[:, 0]

    def measure(
        self, x: Tensor, y: Tensor, *, rejection: bool | None = True, draws: int | None = None
    ) -> Tensor:
        """`[N]`: the share of runs in which the model is right about x.

        A run in which it rejects x counts as `rejection`; with None, the detector is ignored.
        """
        total = torch.zeros(len(x), device=x.device)
        for _ in range((draws or self.draws) if len(x) else 0):
            scores = scores_of(self.model, x, self.batch_size)
            holds = is_right(scores.argmax(1), y) & ~scores.isnan().any(1)
            total += holds if rejection is None else holds.where(~self.rejected(x), rejection)
        return total / (draws or self.draws)

    def rejected(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([rejections(self.model, part) for part in x.split(self.batch_size)])

    def fools(self, points: Tensor, index: Tensor) -> Tensor:
        """bool `[N]`, for points near the images at `index`. It keeps nothing."""
        return self.measure(points, self.y[index], draws=min(self.draws, 3)) < 0.5

    def judge(self, attack: str, candidates: Tensor, index: Tensor | None = None) -> Tensor:
        """Take the candidates for the images at `index`. Returns the accuracy `[N]` on them."""
        index = torch.arange(len(self.x), device=self.x.device) if index is None else index
        x = self.x[index]
        candidates = candidates.detach().to(x)
        candidates = self.threat.project_exactly(candidates.where(candidates.isfinite(), x), x)
        return self._take(attack, candidates, index, torch.ones_like(index, dtype=torch.bool))

    def observe(self, attack: str, points: Tensor, index: Tensor) -> None:
        """Like `judge`, for points at any distance. Those outside the threat break nothing."""
        x, points = self.x[index], points.to(self.x).nan_to_num(0).clamp(0, 1)
        if self.threat.is_sparse:
            # Attacks run in float32, whose rounding would count as a change to every pixel.
            points = x.where(points == x.float(), points)
        inside = self.threat.project_exactly(points, x)
        is_inside = (self._distance(points, x) <= self.threat.radius).to(x.device)
        self._take(attack, inside.where(per_image(is_inside, x), points), index, is_inside)

    def judge_poses(self, attack: str, shares: Tensor, index: Tensor) -> Tensor:
        """`judge` for a rotation or a shift, given as `shares [N, 3]` of the threat's limits."""
        assert isinstance(self.threat, Spatial)
        points, distance = self.threat.moved(self.x[index], shares), self.threat.distance(shares)
        return self._take(attack, points, index, torch.ones_like(index, dtype=torch.bool), distance)

    def _distance(self, points: Tensor, x: Tensor) -> Tensor:
        return self.threat.size(points.cpu().double() - x.cpu().double())

    def _take(
        self,
        attack: str,
        points: Tensor,
        index: Tensor,
        is_inside: Tensor,
        distance: Tensor | None = None,
    ) -> Tensor:
        accuracy = self.measure(points, self.y[index])
        is_worse = is_inside & (accuracy < self.accuracy[index])
        self.accuracy[index[is_worse]] = accuracy[is_worse]
        self.adversarials[index[is_worse]] = points[is_worse]
        for position in index[is_worse].tolist():
            self.attacks[position] = attack
        distance = self._distance(points, self.x[index]) if distance is None else distance
        distance = distance.where(accuracy.cpu() < 0.5, math.inf)
        is_closer = distance < self.distances[index.cpu()]
        self.distances[index.cpu()[is_closer]] = distance[is_closer]
        self.closest[index[is_closer]] = points[is_closer]
        for position in index[is_closer].tolist():
            self._closest_attacks[position] = attack
        return accuracy

    def absorb(self, other: "Referee") -> None:
        """Take the least distances that `other` has seen, for the same images and norm."""
        for position in (other.distances < self.distances).nonzero()[:, 0].tolist():
            self.distances[position] = other.distances[position]
            self.closest[position] = other.closest[position]
            self._closest_attacks[position] = other._closest_attacks[position]

    def widen(self, threat: Threat) -> None:
        """Move to a threat that holds every closest point, and make those the adversarials."""
        self.threat, self.adversarials = threat, self.closest.clone()
        self.accuracy = self.accuracy * self.distances.isinf().to(self.accuracy)
        self.attacks = self._closest_attacks.copy()

    def outcomes(self) -> Tensor:
        """`[N]`: the accuracy that is left. For a random model it comes from fresh draws, since
        those that chose a candidate flatter it.
        """
        if self.draws == 1:
            return self.accuracy.clone()
        attacked = torch.tensor([name is not None for name in self.attacks], device=self.x.device)
        fresh = torch.empty_like(self.accuracy)
        for group, rejection in ((attacked, True), (~attacked, False)):
            fresh[group] = self.measure(
                self.adversarials[group], self.y[group], rejection=rejection
            )
        return fresh

    @property
    def robust_accuracy(self) -> float:
        return float(self.outcomes().mean())
