"""The search along the decision boundary, in which only labels decide what is kept.

As in SparseFool (Modas et al., 2019), the boundary's normal ranks the pixels. Here a bisection on
labels then says how many of them it takes.
"""

import torch
from torch import Tensor

from preimage.attacks.boundary import Normal, Oracle, bisect
from preimage.attacks.sparse.steps import pull
from preimage.threats import Selective, per_image
from preimage.threats.l2 import unit

_THINNINGS, _TRIES = 48, 8
QUERIES_A_STEP = 14 + _THINNINGS


def pruned(
    fools: Oracle,
    x: Tensor,
    wrong: Tensor,
    rows: Tensor,
    threat: Selective,
    far: Tensor,
    steps: int,
) -> Tensor:
    """The least projection of `far` that fools the model, if it is nearer than `wrong`."""
    wrong, high = wrong.clone(), threat.size(wrong - x)
    low = torch.zeros_like(high)
    for _ in range(steps):
        middle = ((low + high) / 2).floor() if threat.is_sparse else (low + high) / 2
        if not len(left := (middle > low).nonzero()[:, 0]):
            break
        points = threat.within(far[left], x[left], middle[left])
        is_wrong = fools(points, rows[left])
        wrong[left[is_wrong]] = points[is_wrong]
        high[left[is_wrong]] = middle[left[is_wrong]]
        low[left[~is_wrong]] = middle[left[~is_wrong]]
    return wrong


def walk(
    fools: Oracle,
    x: Tensor,
    start: Tensor,
    rows: Tensor,
    threat: Selective,
    normal: Normal,
    steps: int,
) -> Tensor:
    """From `start`, which fools the model, to points that do so nearer to `x`."""
    point, velocity = start.clone(), torch.zeros_like(x)
    for step in range(steps):
        if not len(left := (threat.size(point - x) > threat.radius).nonzero()[:, 0]):
            break
        clean, own = x[left], rows[left]
        edge = bisect(fools, clean, point[left], own, 6)[1]
        velocity[left] = (1 - 2 / (step + 6)) * velocity[left] + unit(normal(edge, own))
        # Trust in the normal varies from step to step, since how good it is cannot be known.
        trust = per_image(10 ** (2 * torch.rand(len(left), device=x.device) - 1), x)
        far = point[left] + trust * pull(velocity[left], clean)
        point[left] = pruned(fools, clean, point[left], own, threat, far, 8)
        point[left] = _thinned(fools, clean, point[left], own, threat)
    return point


def _thinned(fools: Oracle, x: Tensor, wrong: Tensor, rows: Tensor, threat: Selective) -> Tensor:
    """The least of some random variants of `wrong` that still fool the model.

    Each drops some pixels, takes the rest to 0 or 1, and may bring in one or two others.
    """
    every = torch.arange(len(x), device=x.device)
    for _ in range(_THINNINGS // _TRIES):
        clean, change = x.repeat(_TRIES, 1, 1, 1), (wrong - x).repeat(_TRIES, 1, 1, 1)
        draws = torch.rand_like(clean[:, :1])
        others = torch.randn_like(clean) * (draws < 1 / draws[0].numel())
        far = clean + 10 * (change.sign() * (0.2 + draws)).where(change != 0, 2 * others.sign())
        shares = (1 - 0.6 * torch.rand(len(clean), device=x.device) ** 3).add_(0.05).clamp_(max=1)
        points = threat.within(far, clean, threat.size(change) * shares)
        sizes = threat.size(points - clean).where(fools(points, rows.repeat(_TRIES)), torch.inf)
        least, best = sizes.view(_TRIES, -1).min(0)
        is_kept = per_image(least <= threat.size(wrong - x), x)
        wrong = points[best * len(x) + every].where(is_kept, wrong)
    return wrong
