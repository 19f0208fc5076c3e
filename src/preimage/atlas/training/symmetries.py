"""Changes that may keep an image's class. A partly trained model tells which of them do."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.data.dataset import Data

SYMMETRIES: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror": lambda x: x.flip(3),
    "upside down": lambda x: x.flip(2),
    "transpose": lambda x: x.mT if x.shape[2] == x.shape[3] else x,
    "negative": lambda x: 1 - x,
    "colour order": lambda x: x.flip(1),
    "colour cycle": lambda x: x.roll(1, 1),
}
# Of the right answers, the share that a symmetry must keep: over all, and within a class.
_KEPT_IN_ALL, _KEPT_IN_CLASS = 0.9, 0.6
# Until this share of training is done, every eighth image is kept back to test the symmetries on.
_PILOT, _PROBE_STRIDE, _PROBE_IMAGES = 0.1, 8, 2000


class Symmetries(nn.Module):
    """Changes the images of `data` by shifts, and after a pilot by the symmetries that it found."""

    allowed: Tensor
    """bool `[symmetries, classes]`."""

    def __init__(self, data: Data, shift: int) -> None:
        super().__init__()
        self.data, self.shift = data, shift
        self.stride = _PROBE_STRIDE * math.ceil(len(data) / _PROBE_STRIDE / _PROBE_IMAGES)
        self.register_buffer("allowed", torch.zeros(len(SYMMETRIES), len(data.classes)).bool())

    @property
    def names(self) -> list[str]:
        return [name for name, row in zip(SYMMETRIES, self.allowed, strict=True) if row.any()]

    @staticmethod
    def are_due(done: float, steps: int) -> bool:
        """Whether the pilot ends at this share of training."""
        return _PILOT <= done < _PILOT + 1 / steps

    def usable(
        self, batch: Tensor, done: float, steps: int, predict: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`batch`, with other images for those kept back. It also ends the pilot when due."""
        if self.are_due(done, steps):
            probe = self.data.images[:: self.stride], self.data.labels[:: self.stride]
            self.allowed.copy_(find_symmetries(predict, *probe, len(self.data.classes)))
        return (batch + (batch % self.stride == 0)) % len(self.data) if done < _PILOT else batch

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The changed images of those numbers, and their labels."""
        images, labels = self.data.images.index_select(0, batch), self.data.labels[batch]
        return augmented(images, self.allowed[:, labels], self.shift), labels


def find_symmetries(
    predict: Callable[[Tensor], Tensor], x: Tensor, labels: Tensor, classes: int
) -> Tensor:
    """bool `[symmetries, classes]`, from images `x` that `predict` was not trained on."""

    def hits(images: Tensor) -> Tensor:
        return labels[predict(images) == labels].bincount(minlength=classes)

    plain, changed = hits(x), torch.stack([hits(change(x)) for change in SYMMETRIES.values()])
    guessed = labels.bincount().max()
    skill = plain.sum() - guessed
    # A model that has learned nothing yet is blind to every change.
    is_kept = (changed.sum(1) - guessed >= _KEPT_IN_ALL * skill) & (skill > 3 * guessed.sqrt())
    is_kept &= is_kept.new_tensor([not torch.equal(f(x), x) for f in SYMMETRIES.values()])
    return is_kept[:, None] & (changed >= _KEPT_IN_CLASS * plain) & (plain > 0)


def augmented(x: Tensor, allowed: Tensor, shift: int) -> Tensor:
    """`x`, moved by up to `shift` pixels, with half of the symmetries `allowed [symmetries, N]`."""
    count, _, height, width = x.shape
    windows = functional.pad(x, [shift] * 4, "replicate").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * shift + 1, (2, count), device=x.device)
    x = windows[torch.arange(count, device=x.device), :, down, across]
    chosen = allowed & (torch.rand(allowed.shape, device=x.device) < 0.5)
    for change, where in zip(SYMMETRIES.values(), chosen, strict=True):
        if len(rows := where.nonzero()[:, 0]):
            x.index_copy_(0, rows, change(x.index_select(0, rows)))
    return x
