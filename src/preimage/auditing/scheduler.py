"""The scheduler, which gives each stage to the images that it is likeliest to break."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from preimage.auditing.stages import stages_for
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.targets.target import Access, OutOfQueries

_LEAST_BLOCK = 4
_CONTROL_SHARE, _LEAST_CONTROLS = 0.01, 2
# The accuracy of a random model falls by degrees, on far images as on near ones.
_RANDOM_BREADTH = 3


@dataclass
class Scheduler:
    search: Search
    prunes: bool = True
    tally: dict[str, list[int]] = field(default_factory=dict)
    """For each stage: the images that it was tried on, those that it broke, and its queries."""
    controls: set[int] = field(default_factory=set)
    """Images that the ranking dropped from a stage, and that had it all the same."""
    surprises: int = 0
    """How many of those broke."""
    is_capped: bool = False

    def run(self, stages: list[Stage] | None = None) -> None:
        """Each of `stages` that applies, on the images that have not had it."""
        search = self.search
        order = torch.randperm(len(search.x)).to(search.x.device)
        was_capped, self.is_capped = self.is_capped, True
        with suppress(OutOfQueries):
            for stage in stages or stages_for(search.threat):
                is_needed = len(self._waiting(stage)) and stage.level <= search.effort.level
                if is_needed and stage.applies(search):
                    self._run_stage(stage, order)
            self.is_capped = was_capped

    def _waiting(self, stage: Stage) -> Tensor:
        index = self.search.referee.survivors if stage.tests_proofs else self.search.open
        return index[~self.search.done[stage.name][index]]

    def block_size(self, stage: Stage, survivors: int) -> int:
        search = self.search
        share = stage.share(search) if callable(stage.share) else stage.share
        share *= search.effort.breadth
        # Where the scores cannot be trusted, nothing is pruned by them.
        if share >= 1 or not self.prunes or search.access < Access.SCORES:
            return survivors
        share *= _RANDOM_BREADTH if search.is_random or not search.diagnosis.is_sound else 1
        return min(survivors, max(_LEAST_BLOCK, math.ceil(share * survivors)))

    def _run_stage(self, stage: Stage, order: Tensor) -> None:
        """A block of the nearest images and a random few of the rest, and on while that pays."""
        size = self.block_size(stage, len(self._waiting(stage)))
        while len(index := self._waiting(stage)):
            index = index[stage.nearness(self.search)[index].argsort(descending=True, stable=True)]
            # The same random order for every stage gives the same few images the full treatment.
            count = max(_LEAST_CONTROLS, round(_CONTROL_SHARE * len(order)))
            controls = order[torch.isin(order, index[size:])][:count]
            gains = self._attempt(stage, torch.cat([index[:size], controls]))
            self.controls.update(controls.tolist())
            self.surprises += int((gains[size:] >= 0.5).sum())
            # If only the nearest half gave way, those further off than all of them will not.
            if gains[size // 2 :].sum() < 0.5:
                break

    def _attempt(self, stage: Stage, index: Tensor) -> Tensor:
        """Run `stage` on the images at `index`. Returns the accuracy that each lost."""
        search, referee = self.search, self.search.referee
        before, asked = referee.accuracy[index], search.job.queries
        tally = self.tally.setdefault(stage.name, [0, 0, 0])
        try:
            found = stage.run(search, index)
            if found is not None:
                referee.judge(stage.name, found, index)
            search.done[stage.name][index] = True
            if found is not None and (is_left := torch.isin(index, referee.survivors)).any():
                search.best.offer(found[is_left], search.scores(found[is_left]), index[is_left])
        finally:
            broke = int(((before >= 0.5) & (referee.accuracy[index] < 0.5)).sum())
            tally[:] = (
                tally[0] + len(index),
                tally[1] + broke,
                tally[2] + search.job.queries - asked,
            )
        return before - referee.accuracy[index]
