"""BPDA, EOT and finite differences. Each turns a model into one to attack, so they combine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from preimage.errors import Error, require
from preimage.targets.calls import Model, scores_in, scores_of, with_gradients

Surrogate = Callable[[Tensor], Tensor]


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def graft(value: Tensor, carrier: Tensor) -> Tensor:
    """Exactly `value`, with the gradient of `carrier`."""
    with with_gradients():
        grafted: Tensor = _Graft.apply(carrier.to(value).expand_as(value), value.detach())
    return grafted


@contextmanager
def around_modules(before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Hooks on every module. They leave no trace on a model, and reach TorchScript ones too."""
    with (
        nn.modules.module.register_module_forward_pre_hook(before),
        nn.modules.module.register_module_forward_hook(after, always_call=True),
    ):
        yield


def submodule(model: nn.Module, path: str) -> nn.Module:
    modules = dict(model.named_modules(remove_duplicate=False))
    known = ", ".join([name for name in modules if name][:20])
    require(path in modules, f"the model has no submodule {path!r}; it has {known or 'none'}")
    return modules[path]


def bpda(
    model: nn.Module, surrogates: Mapping[str, Surrogate | str], *, through: Model | None = None
) -> Model:
    """Backward Pass Differentiable Approximation (Athalye et al., 2018).

    The forward pass stays the model's. In the backward pass, the submodule at each path is replaced
    by its surrogate: a function of that submodule's input, or `"identity"`. `through` is a wrapper
    to call the model by. A submodule that the model never calls is an `Error`.
    """
    chosen = {submodule(model, path): (path, _function(s)) for path, s in surrogates.items()}
    unreached = {path for path, _ in chosen.values()}

    def call(x: Tensor) -> Any:
        inputs: list[Tensor] = []

        def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if module not in chosen:
                return None
            require(args and isinstance(args[0], Tensor), f"{chosen[module][0]!r} takes no tensor")
            unreached.discard(chosen[module][0])
            inputs.append(args[0])
            return args[0].detach().clone(), *args[1:]

        def after(module: nn.Module, _: Any, output: Any) -> Tensor | None:
            if module not in chosen or output is None:
                return None
            path, surrogate = chosen[module]
            with with_gradients():
                carrier = surrogate(inputs.pop())
            if not isinstance(output, Tensor) or carrier.shape != output.shape:
                raise Error(
                    f"the surrogate for {path!r} returns the shape {list(carrier.shape)}, "
                    f"but the submodule returns {list(getattr(output, 'shape', ()))}"
                )
            return graft(output, carrier)

        if not (torch.is_grad_enabled() and x.requires_grad):
            return (through or model)(x)
        with around_modules(before, after):
            output = (through or model)(x)
        require(
            not unreached,
            f"the surrogate for {min(unreached, default='')!r} is never reached: the model must "
            "call that submodule, as in module(x), and not its forward method or a compiled copy",
        )
        return output

    return call


def _function(surrogate: Surrogate | str) -> Surrogate:
    if isinstance(surrogate, str):
        require(
            surrogate == "identity", f"a surrogate is a function or 'identity', not {surrogate!r}"
        )
        return lambda x: x
    return surrogate


def eot(model: Model, draws: int = 10) -> Model:
    """Expectation over Transformation (Athalye et al., 2018): mean scores over `draws` runs.

    Each run is a call of its own, since many defences draw once for a whole batch.
    """
    require(draws >= 1, "draws must be 1 or more")
    return lambda x: torch.stack([scores_in(model(x.clone())) for _ in range(draws)]).mean(0)


def finite_differences(model: Model, block: int = 1, step: float = 0.05) -> Model:
    """`model`, with a gradient from its scores alone (after Chen et al., 2017).

    A backward pass moves each square of `block` pixels a side in turn, one channel at a time, and
    so costs each image that many queries.
    """

    def gradient(x: Tensor, scores: Tensor, weights: Tensor) -> Tensor:
        channels, height, width = x.shape
        down, across = (torch.arange(side, device=x.device) // block for side in (height, width))
        cells = down[:, None] * (across[-1] + 1) + across
        cells = cells + (cells.max() + 1) * torch.arange(channels, device=x.device)[:, None, None]
        sizes = cells.flatten().bincount()
        means = x.new_zeros(len(sizes)).index_add_(0, cells.flatten(), x.flatten()) / sizes
        # Each moves towards grey, where [0, 1] leaves it room.
        moves, rises = torch.where(means < 0.5, step, -step) / block, []
        for part in torch.arange(len(sizes), device=x.device).split(1 + 2_000_000 // x.numel()):
            points = x + (cells == part.view(-1, 1, 1, 1)) * moves[cells]
            rises.append((scores_of(model, points.clamp_(0, 1)) - scores) @ weights)
        return (torch.cat(rises) / (moves * sizes))[cells].to(x)

    class Estimated(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            ctx.x, ctx.scores = x.detach(), scores_of(model, x)
            return ctx.scores.clone()

        @staticmethod
        def backward(ctx: Any, weights: Tensor) -> Tensor:
            return torch.stack(list(map(gradient, ctx.x, ctx.scores, weights)))

    return Estimated.apply
