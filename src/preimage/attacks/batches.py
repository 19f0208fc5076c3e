"""Running an attack on more images than fit in a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from preimage.threats import Threat

Attack = Callable[..., Tensor]
"""Takes x, y and the threat; and `targets`, if it is a targeted one."""


def propose(
    attack: Attack, x: Tensor, y: Tensor, threat: Threat, size: int, **columns: Tensor
) -> Tensor:
    """Run `attack` on batches of at most `size`. Each of `columns` has a value for each image."""
    parts = [
        attack(x[rows], y[rows], threat, **{name: column[rows] for name, column in columns.items()})
        for rows in batches(len(x), size, x.device)
    ]
    return torch.cat(parts) if parts else x.clone()


def batches(count: int, size: int, device: torch.device) -> tuple[Tensor, ...]:
    """The numbers up to `count`, in the fewest parts of nearly equal size."""
    return torch.arange(count, device=device).tensor_split(-(-count // size)) if count else ()
