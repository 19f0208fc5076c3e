"""The state of the attacks on one shard, from which each stage goes on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from preimage.attacks.batches import Attack, propose
from preimage.attacks.best import Best
from preimage.attacks.losses import leads
from preimage.attacks.referee import Referee
from preimage.auditing.gradients.diagnosis import Diagnosis
from preimage.auditing.gradients.views import View
from preimage.auditing.job import Job
from preimage.targets.calls import scores_of
from preimage.targets.target import Access

_RIVALS = 9


@dataclass(frozen=True)
class Guarded:
    """A view's scores with the model's detector, for attacks that heed both."""

    view: View
    rejects: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return self.view(x)


class Search:
    def __init__(self, job: Job, referee: Referee, pool: Tensor) -> None:
        self.job, self.referee, self.pool = job, referee, pool
        self.target, self.threat, self.effort = job.target, job.threat, job.effort
        self.x, self.y = referee.x.float(), referee.y
        self.proved = torch.zeros_like(self.y, dtype=torch.bool)
        self.best = Best(self.x, self.y)
        """Each image's nearest miss, by the scores of the best view."""
        self.square = Best(self.x, self.y)
        """Where the Square attack stands."""
        self.square_queries = torch.zeros_like(self.y)
        self.done: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(self.proved))
        """For each stage, the images that have had it."""
        self.queried = torch.zeros_like(self.proved)
        """The images that have had enough queries to stand in for a gradient."""
        self.is_misled = False
        """Set once a control has shown that the gradients or the scores mislead."""

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return self.job.diagnosis

    @property
    def is_diagnosed(self) -> bool:
        """A model that plain PGD breaks on every image needs no diagnosis."""
        return "diagnosis" in vars(self)

    @property
    def view(self) -> View:
        return self.diagnosis.views[0]

    @property
    def guarded(self) -> Guarded:
        return Guarded(self.view, self.target.rejects)

    @property
    def access(self) -> Access:
        return Access.LABELS if self.is_misled else self.diagnosis.access

    @property
    def is_random(self) -> bool:
        return self.referee.draws > 1

    @property
    def open(self) -> Tensor:
        """The indices of the survivors that have no proof."""
        index = self.referee.survivors
        return index[~self.proved[index]]

    def scores(self, points: Tensor) -> Tensor:
        return scores_of(self.view, points, self.referee.batch_size)

    @cached_property
    def clean_leads(self) -> Tensor:
        """`[N, classes]`."""
        return leads(self.scores(self.x), self.y).float().nan_to_num(-1e30, neginf=-torch.inf)

    @cached_property
    def rivals(self) -> Tensor:
        """`[N, R]`: each image's likeliest classes, but for the true one."""
        return self.clean_leads.topk(self.rival_count).indices

    @property
    def rival_count(self) -> int:
        return 1 if self.job.settings.target is not None else min(_RIVALS, self.target.classes - 1)

    @cached_property
    def pairs(self) -> Best:
        """Where the attack on each image and rival stands, in `N × R` rows."""
        count = self.rivals.shape[1]
        x, y = (part.repeat_interleave(count, 0) for part in (self.x, self.y))
        return Best(x, y, self.rivals.flatten())

    def nearest_pairs(self, index: Tensor, count: int) -> Tensor:
        """`[len(index), count]`: the rows of each image's rivals that have come nearest."""
        reached = self.pairs.leads.view_as(self.rivals)[index]
        places = reached.argsort(dim=1, descending=True, stable=True)[:, :count]
        return places + index[:, None] * self.rivals.shape[1]

    def nearest_rival(self, index: Tensor, place: int = 0) -> Tensor:
        return self.rivals.flatten()[self.nearest_pairs(index, place + 1)[:, -1]]

    def propose(self, attack: Attack, index: Tensor, **columns: Tensor) -> Tensor:
        x, y, size = self.x[index], self.y[index], self.referee.batch_size
        return propose(attack, x, y, self.threat, size, **columns)

    def queries_each(self, index: Tensor, share: float) -> int:
        """What an attack may spend on each image, if it may have that share of what is left."""
        left = share * (self.target.limit - self.target.queries) / len(index)
        return int(min(self.effort.queries, left / self.view.draws))
