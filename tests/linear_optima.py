"""A small linear model in colour, whose worst changes have closed forms."""

import torch
from torch import nn
from torch.nn import functional

from preimage.threats import Threat


def linear_model(count=12, classes=3):
    """The model, and 8-bit images `[count, 3, 4, 5]` with its labels for them."""
    torch.manual_seed(1)
    centres = torch.rand(classes, 3, 4, 5)
    model = nn.Sequential(nn.Flatten(), nn.Linear(60, classes)).requires_grad_(False).eval()
    model[1].weight.copy_(2 * centres.flatten(1))
    model[1].bias.copy_(-centres.square().sum((1, 2, 3)))
    blend = torch.linspace(0, 0.45, count).view(-1, 1, 1, 1)
    x = centres[torch.arange(count) % classes].lerp(torch.rand(count, 3, 4, 5), blend)
    x = (255 * x).round() / 255
    return model, x, model(x).argmax(1)


def best_leads(model, x, y, threat):
    """`[N, classes]`: the most that each rival can lead by; for a pose, over a fine grid."""
    threat, weight, scores = Threat.parse(threat), model[1].weight, model(x)
    is_own = functional.one_hot(y, len(weight)).bool()
    if threat.is_spatial:
        axes = [torch.linspace(-1, 1, 41) if part else torch.zeros(1) for part in threat.unit]
        shares = torch.cartesian_prod(*(a[:: 1 + all(threat.unit)] for a in axes))
        moved = [model(threat.moved(one.expand(len(shares), -1, -1, -1), shares)) for one in x]
        leads = torch.stack([(s - s[:, [own]]).amax(0) for s, own in zip(moved, y, strict=True)])
        return leads.masked_fill(is_own, -torch.inf)
    slopes = (weight - weight[y, None]).unflatten(2, x.shape[1:])
    room, size = torch.where(slopes > 0, 1 - x[:, None], x[:, None]), int(threat.radius)
    gains = (slopes.abs() * room).sum(2)
    if threat.norm == "l0":
        most = gains.flatten(2).topk(size).values.sum(2)
    elif threat.norm == "patch":
        most = functional.avg_pool2d(gains, size, 1, divisor_override=1).amax((2, 3))
    else:
        # The dual of the linear program: the least, over prices, of the budget's and the rest.
        prices, worth = slopes.abs().flatten(2)[..., None], slopes.abs().flatten(2)[:, :, None]
        rest = ((worth - prices).clamp(min=0) * room.flatten(2)[:, :, None]).sum(3)
        most = (threat.radius * prices[..., 0] + rest).amin(2)
    return (scores - scores.gather(1, y[:, None]) + most).masked_fill(is_own, -torch.inf)


def least_distances(model, x, y, norm):
    radii = {"l0": range(1, 21), "patch": range(1, 5), "l1": torch.arange(0.04, 10, 0.04).tolist()}
    least = torch.full((len(x),), torch.inf)
    for radius in reversed(radii[norm]):
        least[best_leads(model, x, y, f"{norm}:{radius}").amax(1) > 0] = radius
    return least
