"""Calling a model that may have no gradient, a broken one, or side effects on its input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from preimage.data.validation import check_images, check_labels
from preimage.errors import Error
from preimage.protocols import Rejects
from preimage.runtime import deadline
from preimage.targets.criterion import aims
from preimage.targets.outputs import parts_of
from preimage.threats import Threat

Model = Callable[[Tensor], Any]
"""Images `[N, C, H, W]` to scores `[N, classes]`."""


def scores_in(output: Any) -> Tensor:
    """The scores in a model's output, which may be an object with `logits`, or a tuple."""
    # Every attack comes by here after each pass through the model.
    deadline.check()
    output = output if isinstance(output, Tensor) else parts_of(output)[0]
    if not isinstance(output, Tensor) or output.dim() != 2 or output.shape[1] < 2:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise Error(f"the model must return a score for each class, [N, classes], not {found}")
    return output if output.dtype in (torch.float32, torch.float64) else output.float()


def scores_of(model: Model, x: Tensor, batch_size: int | None = None) -> Tensor:
    """Scores without a graph. The model gets a copy, since some normalise their input in place."""
    with torch.no_grad():
        parts = x.detach().split(batch_size or max(1, len(x)))
        return torch.cat([scores_in(model(part.clone())).detach() for part in parts])


def rejections(model: Any, x: Tensor) -> Tensor:
    """bool `[N]`: what the model's detector rejects, if it has one."""
    answer = model.rejects(x.clone()) if isinstance(model, Rejects) else x.new_zeros(len(x))
    return torch.as_tensor(answer).to(x.device, torch.bool).reshape(len(x))


@contextmanager
def with_gradients() -> Iterator[None]:
    """Gradients are on in here, whatever the caller has switched off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def traced(model: Model, x: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of x that requires a gradient, and its scores, with whatever graph the model keeps."""
    with with_gradients():
        live = x.detach().clone().requires_grad_()
        try:
            return live, scores_in(model(live.clone()))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            # As `x.numpy()` does. A fault that is not about gradients is raised again here.
            return live, scores_of(model, x)


def pull_back(output: Tensor, live: Tensor, weights: Tensor, keep_graph: bool = False) -> Tensor:
    """The gradient of `output · weights` at `live`. It is zero where the model gives none."""
    try:
        (gradient,) = torch.autograd.grad(output, live, weights, retain_graph=keep_graph)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return torch.zeros_like(live)
    return gradient


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, model: Model) -> Tensor:
        ctx.live, ctx.scores = traced(model, x)
        return ctx.scores.detach().clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        gradient = pull_back(ctx.scores, ctx.live, weights, keep_graph=True)
        return gradient.nan_to_num(0, 1e30, -1e30), None


def attackable(model: Model) -> Callable[[Tensor], Tensor]:
    """`model` with a finite gradient for its input, and none that reaches its weights."""

    def call(x: Tensor) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return scores_of(model, x)
        scores: Tensor = _InputGradient.apply(x, model)
        return scores

    return call


def checked(x: Tensor, y: Tensor, threat: str | Threat) -> tuple[Tensor, Tensor, Threat]:
    """An attack's arguments, as copies that autograd may use."""
    with torch.inference_mode(False):
        x = check_images(x).detach().clamp(0, 1).contiguous()
        is_targeted = isinstance(y, Tensor) and y.shape == (len(x),) and aims(y) is not None
        y = y if is_targeted else check_labels(y, len(x))
        return x, y.to(x.device).clone(), Threat.parse(threat)
