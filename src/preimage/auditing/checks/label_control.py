"""A control for the attacks that trust scores: a search in which only labels count."""

from torch import Tensor

from preimage.attacks.boundary import SampledNormal
from preimage.attacks.gradient import climb
from preimage.attacks.losses import margin
from preimage.auditing.stages.queries import find_boundary, walk
from preimage.auditing.stages.search import Search
from preimage.targets.target import Access


def run_label_control(search: Search, sample: Tensor) -> tuple[int, int]:
    """Attack the survivors at `sample` from beyond the boundary, first by labels alone, and then
    with the gradient there as a hint. Returns how many each of the two broke.

    Scores that lie near the boundary fail the self-test. This catches those that lie further off.
    """
    referee = search.referee
    if search.access == Access.LABELS:
        return 0, 0

    def broken() -> int:
        return int((referee.accuracy[sample] < 0.5).sum())

    def gradient(points: Tensor, rows: Tensor) -> Tensor:
        return search.propose(lambda _, y, __, at: _uphill(search, at, y), rows, at=points)

    index, _ = find_boundary(search, sample)
    walk(search, index, SampledNormal(referee.fools, search.x, 24), steps=3)
    by_labels = broken()
    if search.diagnosis.has_gradient:
        walk(search, index, gradient, steps=8)
    return by_labels, broken() - by_labels


def _uphill(search: Search, points: Tensor, y: Tensor) -> Tensor:
    return climb(search.view, points, lambda scores: margin(scores, y))[1]
