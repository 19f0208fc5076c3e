"""Random search, which needs no gradient and should never beat one."""

import torch
from torch import Tensor

from preimage.attacks.losses import margin
from preimage.targets.calls import Model, checked, scores_of
from preimage.threats import Threat


def random_sampling(
    model: Model, x: Tensor, y: Tensor, threat: str | Threat, *, samples: int = 1000
) -> Tensor:
    """The most harmful of `samples` random points on the edge of the threat."""
    x, y, threat = checked(x, y, threat)
    best, best_lead = x.clone(), torch.full((len(x),), -torch.inf, device=x.device)
    for _ in range(samples):
        if not len(left := (best_lead <= 0).nonzero()[:, 0]):
            break
        point = threat.random_edge(x[left])
        lead = margin(scores_of(model, point), y[left]).nan_to_num(torch.inf).float()
        is_better = lead > best_lead[left]
        best[left[is_better]], best_lead[left[is_better]] = point[is_better], lead[is_better]
    return best
