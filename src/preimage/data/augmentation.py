"""Random changes to training images that keep their class."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from preimage.runtime.kernels import linear, nearest_other
from preimage.runtime.seeds import generator_for

_PROBE_IMAGES = 4000


@dataclass(frozen=True)
class WarpStyle:
    knots: int
    """Along each side, of the elastic warp."""
    shift: float
    share: float
    """Of each batch that is warped. The rest stays sharp, since warps blur."""


BROAD = WarpStyle(knots=5, shift=0.07, share=0.75)
FINE = WarpStyle(knots=7, shift=0.04, share=0.88)


@dataclass(frozen=True)
class Augmentation:
    warp: float
    """Strength of the affine and elastic warps; 1 suits handwriting."""
    mirrored: Tensor
    """bool [classes]: whose images may be mirrored left to right."""
    style: WarpStyle

    @classmethod
    def suited_to(
        cls, images: Tensor, labels: Tensor, warp: float | None, style: WarpStyle
    ) -> "Augmentation":
        chosen = torch.randperm(len(images), generator=generator_for("probe"))[:_PROBE_IMAGES]
        mirrored = _symmetric_classes(images[chosen], labels[chosen], int(labels.max()) + 1)
        if warp is None:
            # A warp is a share of each side, which along a long side would be too many pixels.
            squareness = min(images.shape[2:]) / max(images.shape[2:])
            warp = squareness if has_blank_border(images[chosen]) else 0.3
        return cls(warp, mirrored, style)

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """A changed copy of `images [N, C, H, W]`."""
        flip = self.mirrored[labels] & (torch.rand(len(labels), device=labels.device) < 0.5)
        images = images.clone()
        images[flip] = images[flip].flip(-1)
        if self.warp > 0 and (count := int(len(images) * self.style.share)):
            images[:count] = _warp(images[:count], self.warp, self.style)
        return images


def has_blank_border(images: Tensor) -> bool:
    """A figure that floats in its frame can move; one that was scaled to fill it should not."""
    spread = images.std(0, correction=0)
    border = torch.cat([spread[:, [0, -1]].flatten(), spread[:, :, [0, -1]].flatten()])
    return bool(border.mean() < 0.1 * spread.mean())


def _symmetric_classes(images: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The classes whose mirror images lie as near to the class, and as often, as their own do."""
    flat = images.flatten(1)

    def nearest(queries: Tensor) -> tuple[Tensor, Tensor]:
        least, index = nearest_other(queries.flatten(1), flat)
        each = torch.stack([least + flat.square().sum(1), (labels[index] == labels).float()], 1)
        totals = flat.new_zeros(classes, 2).index_add_(0, labels, each)
        return totals[:, 0], totals[:, 1]

    (distance, hits), (mirror_distance, mirror_hits) = nearest(images), nearest(images.flip(-1))
    is_as_near = (labels.bincount(minlength=classes) >= 100) & (mirror_distance <= 1.05 * distance)
    return is_as_near & (mirror_hits >= hits - 3 * hits.sqrt())


def _warp(images: Tensor, strength: float, style: WarpStyle) -> Tensor:
    count, _, height, width = images.shape
    device = images.device

    def uniform(*shape: int) -> Tensor:
        return (2 * torch.rand(count, *shape, device=device) - 1) * strength

    # An affine map is linear between knots, so one interpolation yields both kinds of warp.
    axis = torch.linspace(-1, 1, style.knots, device=device)
    knots = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1).view(-1, 2)
    turn = torch.tensor([[0.0, 1.0], [-1.0, 0.0]], device=device)
    affine = 0.08 * uniform(2, 2) + 0.12 * uniform(1, 1) * turn
    moved = knots + knots @ affine + style.shift * uniform(1, 2) + 0.08 * uniform(len(knots), 2)
    corners = torch.eye(len(knots), device=device).view(1, -1, style.knots, style.knots)
    blend = functional.interpolate(corners, (height, width), mode="bilinear", align_corners=True)
    grid = linear(moved.mT.flatten(0, 1), blend.view(len(knots), -1).T)
    grid = grid.view(count, 2, height, width).permute(0, 2, 3, 1)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=True)
