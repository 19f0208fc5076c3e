"""BPDA and EOT. Each takes a model and returns one to attack, so they combine freely."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from preimage.errors import Error, require
from preimage.targets.calls import Model, scores_in, with_gradients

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


def bpda(model: nn.Module, surrogates: Mapping[str, Surrogate | str]) -> Model:
    """Backward Pass Differentiable Approximation (Athalye et al., 2018).

    The forward pass stays the model's. In the backward pass, the submodule at each path is replaced
    by its surrogate: a function of that submodule's input, or `"identity"`.
    """
    chosen = {submodule(model, path): (path, _function(s)) for path, s in surrogates.items()}

    def call(x: Tensor) -> Any:
        inputs: list[Tensor] = []

        def before(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if module not in chosen:
                return None
            require(args and isinstance(args[0], Tensor), f"{chosen[module][0]!r} takes no tensor")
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

        with ExitStack() as hooks:
            if torch.is_grad_enabled() and x.requires_grad:
                hooks.enter_context(around_modules(before, after))
            return model(x)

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
