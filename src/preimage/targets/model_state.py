"""Using a caller's model and random state, and handing both back as they came."""

import copy
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import torch
from torch import nn

from preimage.runtime.seeds import derive_seed, seeded


@contextmanager
def all_seeded(*parts: object) -> Iterator[None]:
    """Seed PyTorch, NumPy and Python, any of which a random defence may draw from."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(derive_seed(*parts))
    np.random.seed(derive_seed(*parts))
    try:
        with seeded(*parts):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def same_draws() -> AbstractContextManager[None]:
    """In here, a random model draws the same numbers each time, so that runs can be compared."""
    return all_seeded("same draws")


@contextmanager
def frozen(model: nn.Module, device: torch.device | None) -> Iterator[nn.Module]:
    """`model` in eval mode, with frozen weights, on `device`."""
    tensors = [*model.parameters(), *model.buffers()]
    is_elsewhere = device is not None and any(tensor.device != device for tensor in tensors)
    # Weights that were made in inference mode cannot enter a graph.
    if is_elsewhere or any(tensor.is_inference() for tensor in tensors):
        model = copy.deepcopy(model).to(device)
    modes = [(module, getattr(module, "training", False)) for module in model.modules()]
    weights = [(weight, weight.requires_grad) for weight in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        # An exported program refuses: it has only the mode that it was exported in.
        with suppress(NotImplementedError):
            model.eval()
        for weight, _ in weights:
            weight.requires_grad_(False)
        yield model
    finally:
        for module, mode in modes:
            if getattr(module, "training", False) != mode:
                module.training = mode
        for weight, was_trained in weights:
            weight.requires_grad_(was_trained)
        for module, name, buffer, saved in buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            if not (buffer.is_sparse or torch.equal(buffer, saved)):
                buffer.detach().copy_(saved)
