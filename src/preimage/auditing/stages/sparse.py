"""The stages for L1, L0 and patches alone. The others serve them too, with other steps."""

from functools import partial

from torch import Tensor

from preimage import attacks
from preimage.attacks.sparse.patch import patch_sweep, solid_patches
from preimage.auditing.stages.queries import has_scores
from preimage.auditing.stages.search import Search
from preimage.auditing.stages.stage import Stage
from preimage.threats import Patch, Selective

_PLACES, _STEPS = 8, 10


def random_search(name: str, done: int, queries: int, share: float, level: int = 1) -> Stage:
    """That many more `queries` from the nearest miss, for images that have had `done`."""

    def run(search: Search, index: Tensor) -> Tensor:
        count = min(queries, search.queries_each(index, 0.25))
        attack = partial(attacks.square, search.view, queries=count, done=done)
        return search.propose(attack, index, start=search.best.points[index])

    def applies(search: Search) -> bool:
        return isinstance(search.threat, Selective) and has_scores(search)

    return Stage(name, run, applies, queries, share, level)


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


PATCH_SWEEP = Stage(
    "solid patches", _sweep, lambda search: isinstance(search.threat, Patch), _sweep_passes, 0.25
)
