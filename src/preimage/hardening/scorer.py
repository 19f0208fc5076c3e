"""A user's network, made ready to train."""

import copy
from contextlib import nullcontext, suppress

import torch
from torch import Tensor, nn

from preimage.errors import Error, first_line, require
from preimage.runtime.kernels import low_precision
from preimage.targets.target import Target


class Scorer(nn.Module):
    """A float32 copy of a target's network that returns logits, in its fastest form.

    With `sigma`, it adds fresh Gaussian noise to each image.
    """

    def __init__(self, source: Target, x: Tensor, y: Tensor, sigma: float | None) -> None:
        super().__init__()
        weights = [weight for weight in source.module.parameters() if weight.is_floating_point()]
        require(weights, f"{source.name} has no weights to train: harden needs a torch network")
        self.gives_probabilities, self.sigma = False, sigma
        try:
            self.network = copy.deepcopy(source.module).float().to(x.device).eval()
            # A network that is frozen as a whole was only loaded for use.
            if not any(weight.requires_grad for weight in weights):
                self.network.requires_grad_(True)
            target = Target(self.network)
            target.normalisation = self.normalisation = source.normalisation
            target.connect(x, y, None, len(x))
            self.readout = target.readout
            scores = self(x).detach()
            has_gradient = self._has_gradient(x, autocast=False)
        except Error:
            raise
        except Exception as error:
            shape, cause = list(x.shape[1:]), first_line(error)
            raise Error(f"the network cannot train on images of shape {shape}: {cause}") from error
        require(
            has_gradient,
            "the network has no gradient for its images or its weights, so training would only "
            "hide attacks: harden it without the step that stops the gradient",
        )
        self.classes = scores.shape[1]
        self.gives_probabilities = bool(
            (scores >= 0).all() and (scores.sum(1) - 1).abs().max() < 1e-4
        )
        # `view` fails on the faster layout, and some operators fail in bfloat16.
        if not self.to(memory_format=torch.channels_last)._runs(x, autocast=False):  # type: ignore[call-overload]
            self.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.takes_autocast = not self.gives_probabilities and self._runs(x, autocast=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.sigma:
            x = x + self.sigma * torch.randn_like(x)
        if self.normalisation:
            x = (x - self.normalisation[0].to(x)) / self.normalisation[1].to(x)
        scores = self.readout(self.network(x.contiguous().clone()), len(x))
        return (scores + 1e-30).log() if self.gives_probabilities else scores

    def _has_gradient(self, x: Tensor, autocast: bool) -> bool:
        live = x.clone().requires_grad_()
        with low_precision(x.device) if autocast else nullcontext():
            scores = self(live)
        if not scores.requires_grad:
            return False
        sources = [live, *(weight for weight in self.parameters() if weight.requires_grad)]
        pulls = torch.autograd.grad(scores, sources, torch.randn_like(scores), allow_unused=True)
        flows = [pull is not None and bool(pull.any() & pull.isfinite().all()) for pull in pulls]
        return flows[0] and any(flows[1:])

    def _runs(self, x: Tensor, autocast: bool) -> bool:
        with suppress(RuntimeError, ValueError, TypeError):
            return self._has_gradient(x, autocast)
        return False
