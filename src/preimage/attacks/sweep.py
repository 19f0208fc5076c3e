"""Trying every one of a list of changes on every image, which needs only the model's labels."""

from collections.abc import Callable

import torch
from torch import Tensor

from preimage.attacks.best import leads_of
from preimage.targets.calls import Model, rejections, scores_of


def sweep(
    model: Model,
    y: Tensor,
    changed: Callable[[Tensor, Tensor], Tensor],
    count: int,
    batch_size: int,
    enough: float = 0.0,
) -> Tensor:
    """The leads `[N, count]` at `changed(rows, options)`, for options from 0 to `count`.

    An image goes no further once a lead is above `enough`. A point that is not tried, or that the
    model's detector rejects, has a lead of −∞.
    """
    leads = torch.full((len(y), count), -torch.inf, device=y.device)
    left, done = torch.arange(len(y), device=y.device), 0
    while done < count and len(left):
        options = torch.arange(done, min(count, done + max(1, batch_size // len(left))))
        rows, options = torch.cartesian_prod(left, options.to(y.device)).unbind(1)
        points = changed(rows, options)
        lead = leads_of(scores_of(model, points, batch_size), y[rows])
        leads[rows, options] = lead.masked_fill_(rejections(model, points), -torch.inf)
        done += len(rows) // len(left)
        left = left[(lead.view(len(left), -1) <= enough).all(1)]
    return leads
