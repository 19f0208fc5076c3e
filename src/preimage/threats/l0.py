"""A change to a bounded number of pixels, anywhere."""

import torch
from torch import Tensor

from preimage.threats.sparse import Sparse


class L0(Sparse):
    norm, label = "l0", "L0"

    def size(self, change: Tensor) -> Tensor:
        return (change != 0).any(1).flatten(1).sum(1).to(change.dtype)

    def support(self, gains: Tensor) -> Tensor:
        flat = gains.flatten(1)
        best = flat.topk(min(int(self.radius), flat.shape[1]), sorted=False).indices
        return torch.zeros_like(flat, dtype=torch.bool).scatter_(1, best, True).view(gains.shape)
