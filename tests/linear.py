"""A linear model on images that keep clear of 0 and 1, whose least distances are known exactly."""

import torch
from torch import nn


def problem(classes=4, count=12, shape=(3, 5, 6)):
    torch.manual_seed(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), classes))
    x = 0.35 + 0.3 * torch.rand(count, *shape)
    model.eval().requires_grad_(False)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    return model, x, model(x).argmax(1)


def distances(model, x, y, norm):
    """`[N, classes]`: to each class's boundary with the true one, which itself gets ∞."""
    scores, weights = model(x), model[1].weight
    slopes = (weights[y, None] - weights).norm(dim=2, p={"l2": 2, "linf": 1}[norm])
    return ((scores.gather(1, y[:, None]) - scores) / slopes).nan_to_num(torch.inf).double()


def halfway(model, x, y, norm):
    """A threat that breaks half of the images, and is close to the boundary for none."""
    least = distances(model, x, y, norm).amin(1).sort().values
    return f"{norm}:{float(least[len(x) // 2 - 1 : len(x) // 2 + 1].mean())}"
