"""The stages that need no gradient."""

from functools import partial

import torch
from torch import Tensor

from preimage import attacks
from preimage.attacks import boundary
from preimage.attacks.approximations import finite_differences
from preimage.attacks.sparse import boundary as sparse_boundary
from preimage.auditing.stages.gradient import adaptive_attack
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.targets.calls import scores_of
from preimage.targets.criterion import is_right
from preimage.targets.target import Access
from preimage.threats import Selective, per_image

_DIFFERENCE_STEPS = 8
_STARTS = 3
# With this many labels for each pixel value, a sampled normal is within about 25° of the true one.
_LABELS_A_VALUE = 8
# On a sound model, Square trails by more than this over the ¾ power of its queries.
_SQUARE_GAP = 16


def has_scores(search: Search) -> bool:
    # One lucky draw of a random model would stop a search by scores.
    return search.diagnosis.has_scores and not search.is_random


def square(name: str, done: int, queries: int, share: float, level: int = 1) -> Stage:
    """That many more `queries`, for images that have had `done`."""

    def run(search: Search, index: Tensor) -> Tensor:
        count = min(queries, search.queries_each(index, 0.25))
        attack = partial(attacks.square, search.view, queries=count, done=done)
        start = {"start": search.square.points[index]} if done else {}
        found = search.propose(attack, index, **start)
        search.square.offer(found, search.scores(found), index)
        search.square_queries[index] = done + queries
        return found

    def applies(search: Search) -> bool:
        if isinstance(search.threat, Selective):
            return False
        return has_scores(search) and (not done or _square_keeps_up(search, done))

    def nearness(search: Search) -> Tensor:
        return search.best.leads + (search.square.leads.clamp(min=-1e9) if done else 0)

    return Stage(name, run, applies, queries, share, level, nearness=nearness)


def _square_keeps_up(search: Search, done: int) -> bool:
    """Whether Square has broken an image, or has come nearly as far as the best attack."""
    tried, clean = search.square_queries >= done, search.clean_leads.amax(1)
    gains = (search.square.leads - clean) / (search.best.leads - clean).clamp(min=1e-6)
    is_close = gains[tried].median() > 1 - _SQUARE_GAP * done**-0.75
    return bool(is_close or (search.square.leads > 0).any() or search.effort.level > 1)


def _transfer(search: Search, index: Tensor) -> Tensor:
    # A well-trained substitute gets the most from each label, but takes the most time.
    is_scarce = search.access == Access.LABELS and search.queries_each(index, 1) < _label_queries(
        search
    )
    queries = len(index) * search.queries_each(index, 0.6 if is_scarce else 0.3)
    retries, steps = (max(8, min(queries // 3500, 24)), 300) if is_scarce else (8, 100)
    x, y, seeds = search.x[index], search.y[index], search.pool
    found = attacks.substitute(
        search.view, x, y, search.threat, seeds=seeds, retries=retries, steps=steps, queries=queries
    )
    # A near miss is a far better start for the search along the boundary than another image is.
    ends, is_found = boundary.beyond(search.referee.fools, x, found, index)
    search.referee.observe("substitute", ends[is_found], index[is_found])
    return found


def differences(name: str, place: int) -> Stage:
    """PGD by finite differences: on the margin, or towards the rival that is `place`-th nearest."""

    def run(search: Search, index: Tensor) -> Tensor:
        (channels, height, width), block = search.x.shape[1:], 1
        most = search.queries_each(index, 0.6) // _DIFFERENCE_STEPS
        while (
            block < max(height, width)
            and channels * -(-height // block) * -(-width // block) > most
        ):
            block += 1
        attack = adaptive_attack(search, finite_differences(search.view, block), _DIFFERENCE_STEPS)
        columns = {"targets": search.nearest_rival(index, place)} if place else {}
        found = search.propose(attack, index, start=search.best.points[index], **columns)
        search.queried[index] |= block == 1
        return found

    return Stage(
        name,
        run,
        lambda s: s.access == Access.SCORES and place < s.rival_count,
        lambda s: min(s.effort.queries, _DIFFERENCE_STEPS * s.x[0].numel()),
        share=0.3 if place else 1.0,
    )


def nearer(search: Search, wrong: Tensor, index: Tensor, steps: int) -> Tensor:
    """Points that still fool the model, by bisection from `wrong` towards the images at `index`."""
    fools, x, threat = search.referee.fools, search.x[index], search.threat
    if isinstance(threat, Selective):
        return sparse_boundary.pruned(fools, x, wrong, index, threat, wrong, steps + 2)
    return boundary.bisect(fools, x, wrong, index, steps)[1]


def find_boundary(
    search: Search, index: Tensor, may_diagnose: bool = True
) -> tuple[Tensor, Tensor]:
    """The images at `index` for which some point is known to fool the model, and those points.

    They lie on the lines to the nearest images of other classes, unless an attack has done better.
    """
    referee, x = search.referee, search.x[index]
    others = torch.cat([search.pool[:100], torch.rand_like(x[:1].repeat(2, 1, 1, 1))])
    labels = scores_of(search.target, others).argmax(1)
    is_start = ~is_right(labels, search.y[index, None]) & ~referee.rejected(others)
    gaps = torch.cdist(x.flatten(1), others.flatten(1)).where(is_start, torch.inf)
    gaps, nearest = gaps.topk(min(_STARTS, len(others)), largest=False)
    for gap, column in zip(gaps.T, nearest.T, strict=True):
        rows = index[gap.isfinite()]
        referee.observe(
            "boundary search", nearer(search, others[column[gap.isfinite()]], rows, 7), rows
        )
    rows = index[referee.distances.isinf().to(x.device)[index]]
    if len(rows) and may_diagnose and search.diagnosis.has_gradient:
        # No other image may have the class that is wanted.
        attack = partial(attacks.least_distance, search.view, steps=20)
        referee.observe("least distance", search.propose(attack, rows), rows)
    index = index[referee.distances.isfinite().to(x.device)[index]]
    return index, referee.closest[index].float()


def walk(search: Search, index: Tensor, normal: boundary.Normal, steps: int) -> None:
    """Search along the boundary from each image's closest known point, and tell the referee."""
    referee, x = search.referee, search.x[index]
    start = referee.closest[index].float()
    if isinstance(threat := search.threat, Selective):
        found = sparse_boundary.walk(referee.fools, x, start, index, threat, normal, steps)
        referee.observe("boundary search", found, index)
        return
    found = boundary.walk(referee.fools, x, start, index, search.threat, normal, steps)
    # A point on the boundary fools the model only just; the same change at full size does so well.
    stretch = search.threat.radius / search.threat.size(found - x).clamp(min=1e-12)
    referee.judge("boundary search", x + per_image(stretch, x) * (found - x), index)
    referee.observe("boundary search", found, index)


def _by_labels(search: Search, everyone: Tensor) -> Tensor:
    index, _ = find_boundary(search, everyone)
    wanted, spent = _label_queries(search), 0
    normal = boundary.SampledNormal(search.referee.fools, search.x, 40)
    # Images that break early leave their queries to the rest.
    while len(index := index[torch.isin(index, search.open)]):
        normal.samples = max(40, min(spent // 20, 400))
        cost = normal.samples + boundary.QUERIES_A_STEP
        if isinstance(search.threat, Selective):
            normal.samples, cost = 40, 40 + sparse_boundary.QUERIES_A_STEP
        steps = min(10, -(-(wanted - spent) // cost), search.queries_each(index, 0.95) // cost)
        if steps < 1:
            break
        walk(search, index, normal, steps)
        spent += steps * cost
    search.queried[index] = spent >= _LABELS_A_VALUE * search.x[0].numel()
    return search.referee.adversarials[everyone].float()


def _label_queries(search: Search) -> int:
    return min(search.effort.queries, max(2000, _LABELS_A_VALUE * search.x[0].numel()))


SUBSTITUTE = Stage("substitute", _transfer, lambda s: s.access < Access.GRADIENTS, 300, level=1)
BOUNDARY = Stage("boundary search", _by_labels, lambda s: s.access == Access.LABELS, _label_queries)
