"""An audit with no radius: the least change that fools the model, for each image.

A search for small changes can be misled like any attack. So an audit at the median distance, with
all its controls, checks it, and the search goes on for as long as that audit finds much.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks.approximations import finite_differences
from preimage.attacks.boundary import bisect
from preimage.auditing.job import Job
from preimage.auditing.stages.queries import BOUNDARY, find_boundary, has_scores
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.sparse import shrink_by_search
from preimage.targets.calls import Model
from preimage.targets.target import Access, OutOfQueries
from preimage.threats import Selective, Threat

Findings = tuple[dict[str, Any], dict[str, Tensor]]

# A race of the rivals: how many go on, and for how many steps.
_ROUNDS = ((9, 6), (3, 20), (1, 60))
PASSES = sum(2 * rivals * steps for rivals, steps in _ROUNDS)
_MOST_CHECKS = 6
# A check has found much if it brings this share of the images this much nearer.
_SHARE, _NEARER = 0.05, 0.9
_STRETCHES = (1.0, 1.02, 1.1, 1.3, 2.0)
_NAME = "least distance"


def typical_threat(job: Job) -> Threat:
    """A radius of the order of the model's least distances, at which to diagnose its gradients."""
    search = Search(job, job.referee(job.sample[0][:8], job.sample[1][:8], 1), job.pool)
    index, referee = search.open, search.referee
    find_boundary(search, index, may_diagnose=False)
    guesses = referee.distances / 4
    if job.target.offers == Access.GRADIENTS:
        attack = partial(attacks.least_distance, job.target, steps=10)
        referee.observe(_NAME, search.propose(attack, index), index)
        guesses = referee.distances.where(referee.distances < 2 * guesses, guesses)
    guesses = guesses[(guesses > 0) & guesses.isfinite()]
    whole = job.threat.unbounded(job.pool[0].numel())
    radius = float(guesses.median()) if len(guesses) else 0.05 * whole.radius
    return whole.scaled(max(radius, 1.5 * whole.is_sparse) / whole.radius)


def least_changes(search: Search, audit: Callable[[Search], Findings]) -> Findings:
    """Leaves the nearest examples with the referee. `audit` runs on a search that has a radius."""
    referee, target, index = search.referee, search.target, search.open
    asked, whole = search.job.queries, search.threat.unbounded(search.x[0].numel())
    with suppress(OutOfQueries), target.allowed(0.5 * (target.limit - target.queries)):
        _race(search, index)
    tally = {_NAME: [len(index), 0, search.job.queries - asked]}
    for turn in range(_MOST_CHECKS):
        before = referee.distances.clone()
        found = before[(before > 0) & before.isfinite()]
        # Once the median has proved loose, the distances on either side of it may be so too.
        share = (0.5, 0.85, 0.5, 0.2)[turn] if turn < 4 else 0.5
        radius = 0.97 * float(found.quantile(share)) if len(found) else whole.radius / 2
        job = search.job.at(whole.scaled(radius / whole.radius))
        check = Search(job, job.referee(referee.x, search.y), search.pool)
        values, columns = audit(check)
        _add(tally, values["tally"])
        referee.absorb(check.referee)
        nearer = (referee.distances < _NEARER * before).nonzero()[:, 0].to(index.device)
        with suppress(OutOfQueries):
            _refine(search, nearer, 30)
        is_loose = len(nearer) > max(1, _SHARE * len(index))
        if not values["is_tested"] or (not is_loose and share == 0.5):
            break
    columns["tested"] = check.referee.outcomes()
    columns["unsettled"] |= is_loose
    referee.widen(whole)
    tally[_NAME][1] = referee.attacks.count(_NAME)
    return values | {"tally": tally}, columns


def _add(tally: dict[str, list[int]], more: dict[str, list[int]]) -> None:
    for name, figures in more.items():
        tally[name] = [a + b for a, b in zip(tally.get(name, (0, 0, 0)), figures, strict=True)]


def _race(search: Search, index: Tensor) -> None:
    if not len(index):
        return
    if search.diagnosis.has_gradient:
        targets, start = search.rivals[index], None
        views = search.view, search.diagnosis.softened, search.diagnosis.exact[0]
        for (count, steps), view in zip(_ROUNDS, views, strict=True):
            targets = targets[:, :count]
            rows, columns = index.repeat_interleave(targets.shape[1]), {"targets": targets}
            columns |= {} if start is None else {"start": start[:, :count]}
            attack = partial(attacks.least_distance, view, steps=steps)
            found = search.propose(attack, rows, **{k: v.flatten(0, 1) for k, v in columns.items()})
            sizes = search.threat.size(found - search.x[rows])
            order = sizes.where(sizes > 0, math.inf).view_as(targets).argsort(dim=1, stable=True)
            images = torch.arange(len(index), device=index.device)[:, None]
            targets, start = targets[images, order], found.unflatten(0, order.shape)[images, order]
            _offer(search, start[:, 0], index)
    is_open = search.referee.distances.isinf() | (search.access < Access.GRADIENTS)
    left, _ = find_boundary(search, index[is_open.to(index.device)[index]])
    if search.access == Access.LABELS and len(left):
        BOUNDARY.run(search, left)
    _refine(search, left, 100)
    if isinstance(search.threat, Selective) and has_scores(search):
        shrink_by_search(search, index)


def _refine(search: Search, index: Tensor, steps: int) -> None:
    """Go on from each image's closest known point."""
    if not len(index) or search.access == Access.LABELS:
        return
    view: Model = search.view
    if search.access == Access.SCORES:
        steps, most = 12, search.queries_each(index, 0.8) // 12
        view = finite_differences(
            view, max(1, math.ceil((search.x[0].numel() / (most + 1)) ** 0.5))
        )
    start = search.referee.closest[index].float()
    attack = partial(attacks.least_distance, view, steps=steps)
    _offer(search, search.propose(attack, index, start=start), index)


def _offer(search: Search, points: Tensor, index: Tensor) -> None:
    """A repaired view's boundary is only near the model's, so points that fall short go further."""
    referee, x = search.referee, search.x[index]
    short = x.clone()
    for stretch in _STRETCHES:
        point = x.lerp(points, stretch).clamp(0, 1)
        is_wrong = referee.fools(point, index)
        rows = index[is_wrong]
        steps = 0 if stretch < 1.05 else 3
        ends = bisect(referee.fools, short[is_wrong], point[is_wrong], rows, steps)
        referee.observe(_NAME, ends[1], rows)
        index, x, points, short = (part[~is_wrong] for part in (index, x, points, point))
