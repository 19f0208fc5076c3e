"""Stochastic activation pruning (Dhillon et al., 2018)."""

import copy

import torch
from torch import Tensor, nn

from preimage.errors import require
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import activations


class Pruning(nn.Module):
    """Draws activations in proportion to their size, keeps those drawn, and rescales them."""

    def __init__(self, samples: float) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, x: Tensor) -> Tensor:
        sizes = x.detach().abs()
        shares = sizes / sizes.sum(tuple(range(1, x.dim())), keepdim=True).clamp(min=1e-30)
        kept = 1 - torch.exp(self.samples * x.shape[1:].numel() * torch.log1p(-shares))
        return x * ((torch.rand_like(x) < kept) / kept.clamp(min=1e-12))


def build(context: BuildContext, classifier: nn.Module, samples: float = 1.0) -> nn.Module:
    """`samples` is the number of draws for each activation of a layer."""
    require(samples > 0, "samples must be above 0")
    pruned = copy.deepcopy(classifier)
    require(paths := activations(pruned), "the classifier has no hidden layer to prune")
    for path in paths:
        pruned.set_submodule(path, nn.Sequential(pruned.get_submodule(path), Pruning(samples)))
    return pruned
