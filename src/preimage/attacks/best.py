"""The best point so far, which every iterative attack keeps."""

import torch
from torch import Tensor

from preimage.attacks.losses import margin
from preimage.targets.criterion import is_right


class Best:
    """For each image, the point at which a rival came furthest ahead, and that lead.

    The rival is the image's one of `targets`, or any. A lead above 0 is a wrong label.
    """

    def __init__(self, x: Tensor, y: Tensor, targets: Tensor | None = None) -> None:
        self.y, self.targets, self.points = y, targets, x.clone()
        self.leads = torch.full((len(x),), -torch.inf, device=x.device)

    def offer(self, points: Tensor, scores: Tensor, rows: Tensor | None = None) -> Tensor:
        """Keep the better of `points`, for the images at `rows`. Returns their leads."""
        rows = torch.arange(len(points), device=points.device) if rows is None else rows
        lead = leads_of(scores, self.y[rows], None if self.targets is None else self.targets[rows])
        (better,) = (lead >= self.leads[rows]).nonzero().T
        self.points[rows[better]], self.leads[rows[better]] = points.detach()[better], lead[better]
        return lead


def leads_of(scores: Tensor, y: Tensor, targets: Tensor | None = None) -> Tensor:
    """The margin, but above 0 exactly where the label is wrong: by any class, a tie or NaN."""
    scores = scores.detach()
    lead = margin(scores, y).float().nan_to_num(torch.inf)
    aimed = lead if targets is None else margin(scores, y, targets).float()
    is_wrong = ~is_right(scores.argmax(1), y) | (lead > 0)
    return torch.where(is_wrong, lead.clamp(min=1e-30), aimed)
