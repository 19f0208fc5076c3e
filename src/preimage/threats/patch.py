"""A change within one square of a bounded side, anywhere."""

import torch
from torch import Tensor

from preimage.threats.sparse import Sparse


class Patch(Sparse):
    norm, label = "patch", "patch"

    def size(self, change: Tensor) -> Tensor:
        """The side of the least square that covers each change."""
        is_changed = (change != 0).any(1)
        spans = [
            ((line.cumsum(1) > 0) & (line.flip(1).cumsum(1).flip(1) > 0)).sum(1)
            for line in (is_changed.any(2), is_changed.any(1))
        ]
        return torch.maximum(*spans).to(change.dtype)

    def sums(self, values: Tensor) -> Tensor:
        """`[N, places]`: the sum of `values [N, 1, H, W]` over the square at each place."""
        for axis in (2, 3):
            values = values.unfold(axis, min(int(self.radius), values.shape[axis]), 1).sum(-1)
        return values.flatten(1)

    def mask(self, places: Tensor, shape: torch.Size) -> Tensor:
        """bool `[N, 1, H, W]`: the squares at `places [N]`, in images of `shape [..., H, W]`."""
        (height, width), side = shape[-2:], int(self.radius)
        across = max(width - side, 0) + 1
        down = torch.arange(height, device=places.device) - places[:, None] // across
        right = torch.arange(width, device=places.device) - places[:, None] % across
        rows, columns = ((offsets >= 0) & (offsets < side) for offsets in (down, right))
        return (rows[:, :, None] & columns[:, None])[:, None]

    def support(self, gains: Tensor) -> Tensor:
        return self.mask(self.sums(gains).argmax(1), gains.shape)

    def random_support(self, x: Tensor) -> Tensor:
        return self.mask(torch.rand_like(self.sums(x[:, :1])).argmax(1), x.shape)
