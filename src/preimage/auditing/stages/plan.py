"""The order of attacks: the cheap ones on everything, the costly ones where they may still pay."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.gradient import SAFE_LEAD, margin_pgd
from preimage.attacks.libraries import square_fits
from preimage.attacks.losses import confident_margin, cross_entropy, leads, margin
from preimage.attacks.referee import Referee
from preimage.auditing.effort import Effort
from preimage.auditing.gradients.diagnosis import Diagnosis
from preimage.auditing.gradients.views import View
from preimage.auditing.stages.detector import evade
from preimage.protocols import Generates, Inverts, Rejects
from preimage.targets.calls import Model, scores_of
from preimage.threats import Threat

Attack = Callable[..., Tensor]
"""Takes x, y and the threat; and `targets`, if it is a targeted one."""

_LIKELY_RIVALS = 3
_LEAST_BLOCK = 12
_RANDOM_CONFIDENCE = 4.0


def plain_attack(model: Model, is_random: bool, effort: Effort) -> Attack:
    """What people run: PGD on the cross-entropy of the model as it is."""
    confidence = None if is_random else 0.01
    return partial(attacks.pgd, model, steps=effort.plain_steps, confidence=confidence)


def adaptive_attack(view: View, steps: int) -> Attack:
    has_detector = isinstance(view.root, Rejects)
    # A mistake that a detector catches is no reason to stop, nor is a narrow lead over a few draws.
    confidence = None if has_detector else _RANDOM_CONFIDENCE if view.draws > 1 else SAFE_LEAD
    loss = confident_margin if has_detector else margin
    return partial(margin_pgd, view, steps=steps, loss=loss, confidence=confidence)


def propose(
    attack: Attack, x: Tensor, y: Tensor, threat: Threat, size: int, **columns: Tensor
) -> Tensor:
    """Run `attack` on batches of `size`. Each of `columns` has a value for each image."""
    parts = [
        attack(x[rows], y[rows], threat, **{name: column[rows] for name, column in columns.items()})
        for rows in torch.arange(len(x), device=x.device).split(size)
        if len(rows)
    ]
    return torch.cat(parts) if parts else x.clone()


class Plan:
    """Attacks the images of `referee`. Those that are `proved` get only the cheap attacks."""

    def __init__(
        self, referee: Referee, diagnosis: Diagnosis, effort: Effort, proved: Tensor
    ) -> None:
        self.referee, self.diagnosis, self.effort, self.proved = referee, diagnosis, effort, proved
        self.views, self.view = diagnosis.views, diagnosis.views[0]
        self.is_random = referee.draws > 1
        self.nearness = self._leads(referee.x, referee.y)
        """`[N, classes]`: the best lead that each rival has reached so far."""
        self.tally: dict[str, list[int]] = {}
        """For each attack, the images that it was tried on and that it broke."""

    def run_plain(self) -> None:
        plain = plain_attack(self.referee.model, self.is_random, self.effort)
        self._try("plain PGD", plain, self.referee.survivors)

    def run_adaptive(self, pool: Tensor) -> None:
        """`pool` holds other images of the same kind, for attacks that need examples."""
        steps = self.effort.steps
        for view in self.views[: 2 if self.effort.restarts else 1]:
            self._try(f"PGD ({view.name})", adaptive_attack(view, steps), self.referee.survivors)
        self._past_the_detector()
        self._targeted()
        self._latent()
        can_query = not self.is_random and square_fits(self.referee.x, self.referee.threat)
        if can_query:
            square = partial(attacks.square, self.view, queries=self.effort.screening_queries)
            self._try("Square", square, self._open())
        if self.effort.restarts:
            self._nearest_first(self._restarts)
        if not self.effort.queries:
            return
        if self.diagnosis.is_blind or self.diagnosis.has_only_labels:
            self._without_gradients(pool)
        if can_query:
            square = partial(attacks.square, self.view, queries=self.effort.queries)
            self._nearest_first(partial(self._try, "Square", square))

    def _leads(self, x: Tensor, y: Tensor) -> Tensor:
        ahead = leads(scores_of(self.view, x, self.referee.batch_size), y).float()
        return ahead.nan_to_num(-1e30, neginf=-torch.inf)

    def _open(self, among: Tensor | None = None) -> Tensor:
        index = self.referee.survivors
        index = index[~self.proved[index]]
        return index if among is None else index[torch.isin(index, among)]

    def _try(self, name: str, attack: Attack, index: Tensor, **columns: Tensor) -> None:
        if not len(index):
            return
        referee = self.referee
        x, y, before = referee.x[index], referee.y[index], referee.accuracy[index]
        found = propose(attack, x, y, referee.threat, referee.batch_size, **columns)
        after = referee.judge(name, found, index)
        self.nearness[index] = torch.maximum(self.nearness[index], self._leads(found, y))
        tally = self.tally.setdefault(name, [0, 0])
        tally[0] += len(index)
        tally[1] += int(((before >= 0.5) & (after < 0.5)).sum())

    def _rival(self, index: Tensor, place: int) -> Tensor:
        """Each image's rival that has come `place`-th nearest, counting from 0."""
        return self.nearness[index].topk(1 + place % (self.nearness.shape[1] - 1)).indices[:, -1]

    def _targeted(self) -> None:
        order = self.nearness.topk(min(self.effort.rivals, self.nearness.shape[1] - 1)).indices
        for place, targets in enumerate(order.T):
            steps = self.effort.steps if place < _LIKELY_RIVALS else self.effort.steps // 2
            index = self._open()
            self._try(
                "targeted PGD", adaptive_attack(self.view, steps), index, targets=targets[index]
            )

    def _past_the_detector(self) -> None:
        if not isinstance(model := self.referee.model, Rejects):
            return
        attack = partial(evade, self.view, model, steps=5 * self.effort.steps)
        for place in range(1 + self.effort.restarts):
            index = self._open()
            self._try("PGD on the detector too", attack, index, targets=self._rival(index, place))

    def _latent(self) -> None:
        model, steps = self.referee.model, self.effort.steps
        if isinstance(model, Inverts):
            rounds = max(1, steps // 8)
            descent = partial(attacks.latent_descent, self.view, inverter=model, rounds=rounds)
            self._try("latent descent", descent, self._open())
        if isinstance(model, Generates):
            joint = partial(attacks.joint, self.view, generator=model, steps=2 * steps)
            index = self._open()
            self._try("joint image and latent", joint, index, targets=self._rival(index, 0))

    def _restarts(self, block: Tensor) -> None:
        steps, long_steps = 2 * self.effort.steps, 5 * self.effort.steps
        for restart in range(self.effort.restarts):
            index, view = self._open(block), self.views[restart // 2 % min(2, len(self.views))]
            attack = adaptive_attack(view, steps)
            self._try("PGD restarts", attack, index, targets=self._rival(index, restart % 2))
        if self.is_random:
            # The expected margin can be won by a few large draws; the expected loss cannot.
            smooth = partial(adaptive_attack(self.view, steps), loss=cross_entropy, confidence=None)
            self._try("PGD restarts", smooth, self._open(block))
            return
        index = self._open(block)
        apgd = partial(attacks.apgd, self.view, steps=long_steps, loss=margin)
        self._try("APGD", apgd, index, targets=self._rival(index, 0))
        self._try("FAB", partial(attacks.fab, self.view, steps=steps, rivals=1), self._open(block))

    def _nearest_first(self, attack: Callable[[Tensor], None]) -> None:
        """Attack the survivors in blocks, the nearest to breaking first, while that pays."""
        index = self._open()
        index = index[self.nearness[index].amax(1).argsort(descending=True, stable=True)]
        for block in index.split(max(_LEAST_BLOCK, len(index) // 8)):
            before = self.referee.accuracy[block]
            attack(block)
            gains = before - self.referee.accuracy[block]
            # If only the nearest half gave way, those further off than all of them will not.
            is_ranked_well = not (self.diagnosis.is_blind or self.diagnosis.has_only_labels)
            if gains[len(block) // 2 if is_ranked_well else 0 :].sum() < 0.5:
                break

    def _without_gradients(self, pool: Tensor) -> None:
        transfer = partial(attacks.substitute, self.view, seeds=pool, retries=12)
        self._try("substitute", transfer, self._open())
        if self.diagnosis.has_only_labels and not self.is_random:
            decisions = partial(attacks.hop_skip_jump, self.view, pool=pool, steps=30)
            self._nearest_first(partial(self._try, "HopSkipJump", decisions))
