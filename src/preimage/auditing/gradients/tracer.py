"""Running a model with taps at its landmarks, to watch tensors or to change their gradients.

A place is the input or output of a submodule, or the input of a well-known operation. Nothing here
changes a value of the forward pass, and nothing stays behind on the model.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from preimage.attacks.approximations import around_modules, graft
from preimage.auditing.gradients import operations
from preimage.auditing.gradients.operations import Event
from preimage.targets.calls import Model, scores_in, with_gradients


class Place(NamedTuple):
    module: str
    side: str
    """`input`, `output`, or an operation and its line."""
    visit: int = 0

    def __str__(self) -> str:
        return f"the {self.side} of {self.module or 'the model'}"


START, END = Place("", "input", -1), Place("", "output", -1)
_MOST_VISITS = 40
_MOST_REWIRED = 20_000


@dataclass(frozen=True)
class Bridge:
    """Carries the gradient of a place back to `source`, through `surrogate`."""

    source: Place
    surrogate: Callable[[Tensor], Tensor]
    source_shape: torch.Size
    shape: torch.Size


@dataclass(frozen=True)
class Repairs:
    bridges: Mapping[Place, Bridge] = field(default_factory=dict)
    rewired: frozenset[Place] = frozenset()
    """After these places, up to the next, rounding and cuts pass the gradient straight through."""
    scores: Place = END
    """Where the attack reads the scores."""
    softened: bool = False
    depth: int = 100
    """Submodules that are nested deeper than this are left alone."""


class Tracer(TorchFunctionMode):
    """One forward pass of `call`, whose submodules are those of `root`.

    It keeps the values at the places in `watched`; all of them, if that is None. With `probing`,
    each kept value is also a leaf of the graph, and suspicious operations are logged.
    """

    def __init__(
        self,
        call: Model,
        root: nn.Module,
        repairs: Repairs,
        watched: Container[Place] | None = (),
        probing: bool = False,
    ) -> None:
        super().__init__()
        self.call, self.repairs, self.watched, self.probing = call, repairs, watched, probing
        self.paths = {id(module): path for path, module in root.named_modules()}
        self.wanted = {repairs.scores, *(bridge.source for bridge in repairs.bridges.values())}
        self.values: dict[Place, Tensor] = {}
        self.live: dict[Place, Tensor] = {}
        self.events: dict[Place, list[Event]] = defaultdict(list)
        """By the place after which they happened."""
        self.order: list[Place] = []
        self.bridged: set[Place] = set()
        self.silenced: list[str] = []
        """The submodules that were called with gradients switched off."""
        self._visits: Counter[tuple[str, str]] = Counter()
        self._stack: list[tuple[str, ExitStack]] = []
        self._last: tuple[Tensor, int] | None = None
        self._is_busy, self._rewired = False, 0

    def run(self, x: Tensor) -> Tensor:
        """The scores at `repairs.scores`, or the model's own if that place was not met."""
        self.count, self.has_graph, self.thread = len(x), x.requires_grad, threading.get_ident()
        x = self._tap(START, x)
        with around_modules(self._before, self._after), self:
            output = self.call(x)
        self.output = self._tap(END, scores_in(output))
        hidden = self.live.get(self.repairs.scores)
        return hidden if hidden is not None and hidden.shape == self.output.shape else self.output

    @property
    def is_whole(self) -> bool:
        """Whether every repair found its place."""
        return self.repairs.scores in self.live and len(self.bridged) == len(self.repairs.bridges)

    @property
    def _module(self) -> str:
        return self._stack[-1][0] if self._stack else ""

    def _is_active(self) -> bool:
        return not self._is_busy and threading.get_ident() == self.thread

    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not self._is_active():
            return None
        path = self.paths.get(id(module), type(module).__name__)
        self._stack.append((path, ExitStack()))
        if len(self._stack) > self.repairs.depth + 1 or not args:
            return None
        first = self._visit(path, "input", args[0])
        is_whole_batch = isinstance(first, Tensor) and first.requires_grad
        if self.has_graph and is_whole_batch and not torch.is_grad_enabled():
            self.silenced.append(path)
            self._stack[-1][1].enter_context(with_gradients())
        return first, *args[1:]

    def _after(self, module: nn.Module, _: Any, output: Any) -> Any:
        if not self._is_active() or not self._stack:
            return None
        is_tapped = len(self._stack) <= self.repairs.depth + 1
        path, context = self._stack.pop()
        with context:
            return self._visit(path, "output", output) if is_tapped else None

    def _visit(self, module: str, side: str, value: Any) -> Any:
        self._is_busy = True
        try:
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            if value.dim() < 2 or len(value) != self.count or isinstance(value, nn.Parameter):
                return value
            visit = self._visits[module, side]
            self._visits[module, side] += 1
            return self._tap(Place(module, side, visit), value) if visit < _MOST_VISITS else value
        finally:
            self._is_busy = False

    def _tap(self, place: Place, value: Tensor) -> Tensor:
        bridge = self.repairs.bridges.get(place)
        version = 0 if value.is_inference() else value._version
        is_repeat = self._last and self._last[0] is value and self._last[1] == version
        is_named = place == END or place in self.wanted or place in self.repairs.rewired
        is_watched = self.watched is not None and place in self.watched
        if is_repeat and not (bridge or is_named or is_watched):
            return value
        with with_gradients():
            if bridge and self._fits(bridge, value):
                self.bridged.add(place)
                if self.has_graph:
                    value = graft(value, bridge.surrogate(self.live[bridge.source].float()))
            if self.watched is None or is_watched:
                self.values[place] = value.detach().clone().requires_grad_(self.probing)
                if self.probing:
                    value = graft(value, self.values[place] + value)
            if self.probing or place in self.wanted:
                self.live[place] = value.clone()
        self.order.append(place)
        self._last = value, 0 if value.is_inference() else value._version
        return value

    def _fits(self, bridge: Bridge, value: Tensor) -> bool:
        source = self.live.get(bridge.source)
        has_source = source is not None and source.shape[1:] == bridge.source_shape
        return has_source and value.shape[1:] == bridge.shape

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_busy:
            return func(*args, **kwargs)
        name, is_in_place = operations.name_of(func)
        is_in_place = is_in_place or kwargs.get("inplace") is True
        is_shallow = len(self._stack) <= self.repairs.depth
        if args and is_shallow and name in operations.LANDMARKS and not is_in_place:
            side = f"input of {name} ({operations.calling_line()})"
            args = (self._visit(self._module, side, args[0]), *args[1:])
        result = self._operate(name, is_in_place, func, args, kwargs)
        if self.probing and (found := operations.suspicion(name, args, kwargs, result)):
            event = Event(*found, self._module, operations.calling_line())
            if event not in (events := self.events[self.order[-1]]):
                events.append(event)
        return result

    def _operate(
        self, name: str, is_in_place: bool, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name in operations.LEAVING:
            return func(args[0].detach(), *args[1:], **kwargs)
        is_live = bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad
        is_rewiring = self.has_graph and self.order[-1] in self.repairs.rewired
        if is_live and is_rewiring and operations.is_rewired(name, kwargs):
            remedy = operations.rewired
        elif (
            is_live
            and self.repairs.softened
            and operations.is_softened(name)
            and torch.is_grad_enabled()
        ):
            remedy = operations.softened
        elif is_rewiring and "grad" not in name and "inference" not in name:
            self._rewired += 1
            if self._rewired > _MOST_REWIRED:
                raise RuntimeError("too long a loop to differentiate")
            with with_gradients():
                return func(*args, **kwargs)
        else:
            return func(*args, **kwargs)
        with with_gradients():
            result = remedy(name, func, args, kwargs)
            return args[0].copy_(result) if is_in_place else result
