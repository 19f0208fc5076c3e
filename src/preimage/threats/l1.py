"""A change whose absolute values have a bounded sum."""

import torch
from torch import Tensor

from preimage.threats.base import per_image
from preimage.threats.selective import Selective

_BISECTIONS = 20


def knapsack(worth: Tensor, room: Tensor, budget: Tensor | float) -> Tensor:
    """The amounts `[N, n]`, each up to its `room`, that get the most `worth` from `budget`."""
    order = worth.argsort(1, descending=True)
    room = (room * (worth > 0)).gather(1, order)
    taken = (budget - room.cumsum(1) + room).clamp_(min=0).minimum(room)
    return torch.empty_like(taken).scatter_(1, order, taken)


class L1(Selective):
    norm, label, order = "l1", "L1", 1

    def unbounded(self, pixels: int) -> "L1":
        return L1(pixels)

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(1)

    def steepest(self, gradient: Tensor, at: Tensor | None = None) -> Tensor:
        # One value cannot take the whole radius, so the step fills the steepest in turn.
        room = torch.ones_like(gradient) if at is None else (1 - at).where(gradient > 0, at)
        budget = self.radius or 1
        amounts = knapsack(gradient.flatten(1).abs(), room.flatten(1), budget)
        return amounts.view(gradient.shape) * gradient.sign() / budget

    def project(self, candidate: Tensor, x: Tensor) -> Tensor:
        return self.within(candidate, x, x.new_full((len(x),), self.radius))

    def within(self, candidate: Tensor, x: Tensor, radii: Tensor) -> Tensor:
        """The nearest point (Croce and Hein, 2021): every value's change shrinks by one amount."""
        change, clipped = candidate - x, candidate.clamp(0, 1)
        wanted, room = change.flatten(1).abs(), (clipped - x).flatten(1).abs()
        high = wanted.amax(1, keepdim=True)
        low, none = torch.zeros_like(high), x.new_zeros(())
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = (wanted - middle).clamp_(none, room).sum(1, keepdim=True) <= radii[:, None]
            low, high = low.where(fits, middle), middle.where(fits, high)
        shrunk = x + (wanted - high).clamp_(none, room).view(x.shape) * change.sign()
        return clipped.where(per_image(room.sum(1) <= radii, x), shrunk.clamp(0, 1))

    def project_exactly(self, candidate: Tensor, x: Tensor) -> Tensor:
        # Room for the rounding of the sum, and of each value.
        room = torch.finfo(x.dtype).eps * (64 * self.radius + x.shape[1:].numel() / 2)
        return L1(max(self.radius - room, 0)).project(candidate, x)

    def random_point(self, x: Tensor) -> Tensor:
        change = torch.empty_like(x).exponential_() * torch.randn_like(x).sign()
        total = self.size(change) + x.new_empty(len(x)).exponential_()
        return self.project(x + change * per_image(self.radius / total, x), x)
