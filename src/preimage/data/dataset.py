"""Labelled images in memory."""

import hashlib
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from preimage.data.pictures.preparation import Preparation
from preimage.errors import require
from preimage.runtime.seeds import generator_for


@dataclass(frozen=True, eq=False)
class Data:
    """Prepared images with their labels, as `read` returns them."""

    images: Tensor = field(repr=False)
    """float32 `[N, C, H, W]` in [0, 1]."""
    labels: Tensor = field(repr=False)
    """int64 `[N]`, indices into `classes`."""
    classes: tuple[str, ...]
    preparation: Preparation
    names: tuple[str, ...] | None = field(default=None, repr=False)
    """The file of each image, if the images came from image files."""

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, rows: Tensor) -> Tensor:
        """The images numbered `rows`, as `preparation` makes them."""
        return self.images[rows]

    def take(self, indices: Tensor) -> "Data":
        """The images at `indices`, which are positions or a mask."""
        names = self.names and tuple(
            self.names[i] for i in torch.arange(len(self))[indices].tolist()
        )
        return replace(self, images=self.images[indices], labels=self.labels[indices], names=names)

    def sample(self, count: int | None, seed: int = 0) -> "Data":
        """`count` images, each class in proportion. The images keep their order."""
        if count is None or count >= len(self):
            return self
        return self.take(sample_indices(self.labels, count, seed))

    def hold_out(self, count: int, seed: int = 0) -> tuple["Data", "Data"]:
        """The rest, and up to `count` images held out. Every class keeps an image in the rest."""
        is_held = self.held_out(count, seed)
        return self.take(~is_held), self.take(is_held)

    def held_out(self, count: int, seed: int = 0) -> Tensor:
        """bool `[N]`: the images that `hold_out` holds out."""
        order = stratified_order(self.labels, seed)
        held = order[self.labels.bincount()[self.labels[order]] > 1][:count]
        return torch.zeros(len(self), dtype=torch.bool).index_fill_(0, held, True)


class StreamedData(Data):
    """Files that are too many to hold. `images` has small copies, and `pixels` reads the files."""

    def pixels(self, rows: Tensor) -> Tensor:
        assert self.names
        found = self.preparation([self.names[row] for row in rows.tolist()])
        return torch.from_numpy(found).to(self.images.device)


def sample_indices(labels: Tensor, count: int | None, seed: int) -> Tensor:
    require(count is None or count > 0, f"the limit must be 1 or more, not {count}")
    if count is None or count >= len(labels):
        return torch.arange(len(labels))
    return stratified_order(labels, seed)[:count].sort().values


def stratified_order(labels: Tensor, seed: int) -> Tensor:
    """A shuffle in which every prefix holds each class in proportion."""
    shuffled = torch.randperm(len(labels), generator=generator_for(seed, "sample"))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    counts = labels.bincount()
    rank = torch.empty_like(labels)
    rank[by_class] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[by_class]]
    position = (rank + 0.5) / counts[labels]
    return shuffled[position[shuffled].argsort(stable=True)]


def digest(*tensors: Tensor) -> str:
    """SHA-256 of the tensors' shapes, types and contents."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
