"""Image quilting (Guo et al., 2018): the image, rebuilt from patches of clean training images."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.runtime.kernels import linear
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended

PATCH, OVERLAP = 5, 2
_STRIDE = PATCH - OVERLAP
_QUERIES_AT_ONCE = 1000


def minimum_cut(errors: Tensor) -> Tensor:
    """The connected downward path `[..., rows]` of least total `errors [..., rows, columns]`."""
    columns = torch.arange(errors.shape[-1], device=errors.device)
    jumps = torch.where((columns[:, None] - columns).abs() > 1, torch.inf, 0)
    totals, parents = errors[..., 0, :], []
    for row in errors.unbind(-2)[1:]:
        totals, parent = (totals[..., None, :] + jumps).min(-1)
        totals = totals + row
        parents.append(parent)
    path = [totals.argmin(-1, keepdim=True)]
    for parent in reversed(parents):
        path.append(parent.gather(-1, path[-1]))
    return torch.cat(path[::-1], -1)


def stitch(pieces: Tensor) -> Tensor:
    """Join `pieces [..., count, C, rows, PATCH]` from left to right, each along its minimum cut."""
    old, new = pieces[..., :-1, :, :, _STRIDE:], pieces[..., 1:, :, :, :OVERLAP]
    cut = minimum_cut((old - new).square().sum(-3))
    is_old = torch.arange(OVERLAP, device=pieces.device) < cut[..., None, :, None]
    joined = pieces[..., :_STRIDE].clone()
    joined[..., 1:, :, :, :OVERLAP] = old.where(is_old, new)
    return torch.cat([joined.movedim(-4, -2).flatten(-2), pieces[..., -1, :, :, _STRIDE:]], -1)


def _patches(x: Tensor) -> Tensor:
    """`[N, rows, columns, C, PATCH, PATCH]`, with the image's edge repeated to fill the last."""
    below, right = (max(PATCH - side, (PATCH - side) % _STRIDE) for side in x.shape[2:])
    x = functional.pad(x, (0, right, 0, below), "replicate")
    return x.unfold(2, PATCH, _STRIDE).unfold(3, PATCH, _STRIDE).movedim(1, 3)


class Quilting(nn.Module):
    library: Tensor

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        # Each patch of the library has a twin, its nearest; a coin chooses between the two.
        self.register_buffer("library", torch.zeros(size, 2, channels * PATCH * PATCH))

    def collect(self, images: Tensor) -> None:
        """Fill the library with real patches that lie near the centres of a k-means clustering."""
        chosen = images[torch.randperm(len(images))[:1000]]
        patches = _patches(chosen).flatten(3).flatten(0, 2).unique(dim=0)
        centres = patches[torch.randint(len(patches), (len(self.library),))]
        for _ in range(6):
            nearest = _nearest(patches, centres)
            sums = centres.index_add(0, nearest, patches)
            centres = sums / (1 + nearest.bincount(minlength=len(centres))[:, None])
        centres[0] = patches[0]  # The darkest, which is the background of many data sets.
        twins = [
            torch.cdist(part, patches).topk(2, largest=False).indices for part in centres.split(100)
        ]
        self.library.copy_(patches[torch.cat(twins)])

    def forward(self, x: Tensor) -> Tensor:
        patches = _patches(x.detach())
        nearest = _nearest(patches.reshape(-1, self.library.shape[2]), self.library[:, 0])
        chosen = self.library[nearest, torch.randint_like(nearest, 2)].view(patches.shape)
        quilt = stitch(stitch(chosen).mT).mT
        return quilt[..., : x.shape[2], : x.shape[3]]


def _nearest(queries: Tensor, patches: Tensor) -> Tensor:
    doubled, lengths = -2 * patches, patches.square().sum(1)
    parts = [
        linear(part, doubled, lengths).min(1).indices for part in queries.split(_QUERIES_AT_ONCE)
    ]
    return torch.cat(parts)


def build(context: BuildContext, classifier: nn.Module, patches: int = 1000) -> nn.Module:
    """`patches` is the number of twins in the library."""
    quilting = context.trained(
        f"quilting-{patches}",
        lambda: Quilting(context.shape[0], patches),
        lambda module: module.collect(context.data.images),
    )
    return Defended(quilting, classifier)
