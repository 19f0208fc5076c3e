"""The audit's test of itself (after Zimmermann et al., 2022).

A survivor is moved towards a point that the model is known to label wrongly, until that point is
well inside the threat. Attacks that cannot find such a planted example say nothing by finding no
real one. The model is untouched, and only its labels say that the example is there.
"""

import torch
from torch import Tensor

from preimage.auditing.scheduler import Scheduler
from preimage.auditing.stages.search import Search
from preimage.threats import per_image

PASS_SHARE = 0.9
# The planted example lies at this share of the radius.
_DEPTH = 0.7


def plant(search: Search, sample: Tensor) -> Search | None:
    """A search from new images, each with an adversarial example; None if there are none."""
    referee = search.referee
    distances = referee.distances.float().to(sample.device)
    index = sample[(distances[sample] > search.threat.radius) & distances[sample].isfinite()]
    if not len(index):
        return None
    shares = per_image(_DEPTH * search.threat.radius / distances[index], search.x)
    centres = referee.closest[index].float().lerp(search.x[index], shares)
    if search.threat.is_sparse:
        centres = _partly_undone(search, index)
    judge = search.job.referee(centres, search.y[index])
    # The moved image need not pass the detector; the example must.
    judge.accuracy = judge.measure(centres, search.y[index])
    judge.distances = torch.where(judge.accuracy.cpu() < 0.5, 0, torch.inf).double()
    # Some planted examples lie on the lines to the pool's images, which would give them away.
    return Search(search.job, judge, search.pool.flip(3).roll(1, 2))


def _partly_undone(search: Search, index: Tensor) -> Tensor:
    """Each example, undone a few pixels at a time until the label is right.

    The last of those steps, taken backwards, is the planted example.
    """
    referee, x, threat = search.referee, search.x[index], search.threat
    step = threat.scaled(_DEPTH) if threat.radius > 1 else threat
    centres, left = referee.closest[index].float(), torch.ones_like(index, dtype=torch.bool)
    while left.any():
        centres[left] = step.project(x[left], centres[left])
        left[left.clone()] = referee.fools(centres[left], index[left])
        left &= step.size(centres - x) > 0
    return centres


def count_missed(planted: Search, is_misled: bool) -> int:
    """Run the audit's stages, as the survivors had them, and count the examples that they miss."""
    planted.is_misled = is_misled
    # A random model is only more often wrong than right at its example; that is all to find.
    planted.referee.enough = 0.5
    Scheduler(planted, prunes=False).run()
    return int((planted.referee.accuracy > 0.5).sum())
