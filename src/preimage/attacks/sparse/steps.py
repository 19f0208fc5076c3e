"""The steps that PGD and the Square attack take in place of their usual ones."""

from functools import singledispatch

import torch
from torch import Tensor

from preimage.threats import L0, L1, Patch, Threat, per_image
from preimage.threats.l1 import knapsack


def pull(gradient: Tensor, x: Tensor) -> Tensor:
    """What a step adds to a running sum, whose projection is the next point (dual averaging).

    A plain step would be projected away each time. In the sum, a pixel can earn its place.
    """
    gains = gradient * ((gradient > 0).to(x) - x)
    return (3 * gradient / per_image(gains.flatten(1).amax(1).clamp(min=1e-30), x)).clamp(-30, 30)


@singledispatch
def mutated(threat: Threat, point: Tensor, x: Tensor, progress: float) -> Tensor:
    """A random neighbour of `point`, after Sparse-RS (Croce et al., 2022). It differs less as
    `progress` goes from 0 to 1.
    """
    raise NotImplementedError


@mutated.register
def _(threat: L0, point: Tensor, x: Tensor, progress: float) -> Tensor:
    wanted, priority = _with_new_pixels(point, x, threat.radius, progress)
    return wanted.where(threat.support(priority), x)


@mutated.register
def _(threat: L1, point: Tensor, x: Tensor, progress: float) -> Tensor:
    wanted, priority = _with_new_pixels(point, x, threat.radius / x.shape[1], progress)
    # A channel costs as much as a pixel, so each keeps or loses its place on its own.
    is_new = (priority >= 2) & (torch.rand_like(x) < 1.5 / x.shape[1])
    # A part of the way is often enough.
    share = (0.3 + torch.rand_like(x[:, :1, :1, :1])).clamp(max=1)
    change = (x.lerp(wanted, share).where(is_new, point) - x).flatten(1)
    amounts = knapsack((torch.rand_like(x) + is_new).flatten(1), change.abs(), threat.radius)
    return (x + (amounts * change.sign()).view(x.shape)).clamp(0, 1)


@mutated.register
def _(threat: Patch, point: Tensor, x: Tensor, progress: float) -> Tensor:
    count, _, height, width = x.shape
    down, across = min(int(threat.radius), height), min(int(threat.radius), width)
    mask = threat.support((point != x).any(1, keepdim=True).to(x))
    patch = point[mask.expand_as(x)].view(count, -1, down, across)
    kinds = torch.rand(count, device=x.device)
    # Half of the proposals paint a small square within the patch.
    sides = (torch.rand_like(kinds) ** (1 + 4 * progress) * threat.radius).ceil().clamp(min=1)
    paint = square_masks(sides[:, None], down, across) & per_image(kinds < 0.5, patch)
    patch = _other_corner(patch, paint).where(paint, patch)
    # The rest move it: a little, or to anywhere.
    spans = torch.tensor([height - down, width - across], device=x.device)
    first = mask.flatten(1).byte().argmax(1)
    corner = torch.stack([first // width, first % width], 1)
    near = (corner + torch.randint_like(corner, -2, 3)).clamp(min=0).minimum(spans)
    corner = near.where(kinds[:, None] >= 0.5, corner)
    anywhere = (torch.rand(count, 2, device=x.device) * (spans + 1)).long().minimum(spans)
    corner = anywhere.where(kinds[:, None] >= 0.65, corner)
    mask = threat.mask(corner[:, 0] * (spans[1] + 1) + corner[:, 1], x.shape)
    return x.contiguous().masked_scatter(mask.expand_as(x), patch.contiguous())


def square_masks(sides: Tensor, height: int, width: int) -> Tensor:
    """bool `[N, 1, H, W]`: a square of each of `sides [N, 1]`, at a random place."""

    def window(length: int) -> Tensor:
        first = (torch.rand_like(sides) * (length - sides + 1).clamp_(min=1)).floor_()
        places = torch.arange(length, device=sides.device)
        return (places >= first) & (places < first + sides)

    return (window(height)[:, :, None] & window(width)[:, None])[:, None]


def _with_new_pixels(
    point: Tensor, x: Tensor, pixels: float, progress: float
) -> tuple[Tensor, Tensor]:
    """`point` with a few more pixels changed, and a random priority that puts those first."""
    is_changed, draws = (point != x).any(1, keepdim=True), torch.rand_like(x[:, :1])
    # Changes work best side by side, so half of the proposals add to those that there are.
    is_near = is_changed.roll(1, 2) | is_changed | is_changed.roll(-1, 2)
    is_near = is_near.roll(1, 3) | is_near | is_near.roll(-1, 3)
    draws += is_near & per_image(torch.rand(len(x), device=x.device) < 0.5, x)
    is_new = L0(max(1, int(0.3 * pixels / (1 + 50 * progress)))).support(draws)
    priority = is_changed * draws.frac() + 2 * is_new
    return _other_corner(point, is_new).where(is_new, point), priority


def _other_corner(point: Tensor, mask: Tensor) -> Tensor:
    """`[N, C, 1, 1]`: a random corner of the colour cube, but not the nearest to `point[mask]`."""
    nearest = ((point - 0.5) * mask).sum((2, 3), keepdim=True) > 0
    corner = torch.rand(nearest.shape, device=point.device) < 0.5
    return (corner ^ (corner == nearest).all(1, keepdim=True)).to(point)
