"""The stages for L1, L0 and patches alone. The others serve them too, with other steps."""

from functools import partial

from torch import Tensor

from preimage import attacks
from preimage.attacks.batches import propose
from preimage.attacks.sparse.patch import patch_sweep, solid_patches
from preimage.auditing.stages.queries import has_scores
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.threats import Patch, Selective

_PLACES, _STEPS = 8, 10
_SHRINK, _RUNG_QUERIES, _LEAST_RADIUS = 0.9, 800, 1


def random_search(name: str, done: int, queries: int, share: float, level: int = 1) -> Stage:
    """That many more `queries` from the nearest miss, for images that have had `done`."""

    def run(search: Search, index: Tensor) -> Tensor:
        count = min(queries, search.queries_each(index, 0.25))
        attack = partial(attacks.square, search.view, queries=count, done=done)
        found = search.propose(attack, index, start=search.best.points[index])
        search.square.offer(found, search.scores(found), index)
        return found

    def wanted_share(search: Search) -> float:
        # Where it breaks images that gradients did not, the survivors are far from settled.
        return share * (4 if (search.square.leads > 0).sum() > 1 else 1)

    def applies(search: Search) -> bool:
        return isinstance(search.threat, Selective) and has_scores(search)

    return Stage(name, run, applies, queries, wanted_share, level)


def shrink_by_search(search: Search, index: Tensor) -> None:
    """Lower the distances of the images at `index` by random search, at ever smaller radii.

    Gradients often miss the pixels that matter. An image drops out at the first radius that holds.
    """
    referee, threat, index = search.referee, search.threat, index.cpu()
    index = index[referee.distances[index].isfinite()]
    while len(index) and (farthest := float(referee.distances[index].max())) > _LEAST_RADIUS:
        within = type(threat)(farthest).scaled(_SHRINK)
        is_due = referee.distances[index] > within.radius
        rows = index[is_due].to(search.y.device)
        attack = partial(attacks.square, search.view, queries=_RUNG_QUERIES, done=300)
        given = search.x[rows], search.y[rows], within, referee.batch_size
        found = propose(attack, *given, start=referee.closest[rows].float())
        referee.observe("random search", within.project_exactly(found, given[0]), rows)
        index = index[referee.distances[index] <= within.radius]


def _sweep_queries(search: Search) -> int:
    return search.effort.queries // 5 // search.view.draws


def _sweep(search: Search, index: Tensor) -> Tensor:
    queries = min(_sweep_queries(search), search.queries_each(index, 0.4))
    steps = _STEPS * search.diagnosis.has_gradient
    attack = partial(patch_sweep, search.guarded, queries=queries, places=_PLACES, steps=steps)
    return search.propose(attack, index)


def _sweep_passes(search: Search) -> int:
    assert isinstance(search.threat, Patch)
    colours, places = solid_patches(search.threat, search.x, _sweep_queries(search))
    return len(colours) * len(places) + 2 * _PLACES * _STEPS


# Every survivor gets it: the gradient says little about which of them a solid patch will break.
PATCH_SWEEP = Stage("solid patches", _sweep, lambda s: isinstance(s.threat, Patch), _sweep_passes)
