"""A user's model behind one interface, which says what it offers and counts what it is asked."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from preimage.data.dataset import digest
from preimage.errors import Error, first_line, require
from preimage.protocols import Certifies, Rejects
from preimage.runtime import deadline
from preimage.targets.calls import rejections
from preimage.targets.model_state import same_draws
from preimage.targets.outputs import choose, readouts
from preimage.threats import Threat

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_FIXED_BATCHES = (1, 2, 3, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256)
_PROBE_IMAGES = 16


class Access(IntEnum):
    """What an attacker can rely on. Each level includes those below it."""

    LABELS = 0
    SCORES = 1
    GRADIENTS = 2


class OutOfQueries(BaseException):
    """Like Ctrl-C, it passes the handlers that forgive a model's own exceptions."""


class Target:
    """Maps float images `[N, C, H, W]` in [0, 1] to scores `[N, classes]`, once `connect` has run.

    This class calls a torch module. Another kind of model is a subclass, listed in `kinds.py`.
    """

    offers = Access.GRADIENTS
    dtypes: Sequence[torch.dtype] = _DTYPES
    fixed_batches: Sequence[int] = _FIXED_BATCHES

    def __init__(self, module: nn.Module, name: str | None = None) -> None:
        self.module, self.name = module, name or type(module).__name__
        self.names = [str(name) for name in _sequence(getattr(module, "classes", None))]
        self.notes: list[str] = []
        self.least, self.batch_size, self.dtype = 1, 16, torch.float32
        self.unused: nn.Module | None = None
        """A copy from before the first call."""
        self.provenance: dict[str, str] = {}
        """What else identifies the model, for the report."""
        self.queries = 0
        """The images that have been sent to the model."""
        self.limit = math.inf
        self.normalisation: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def accepts(model: Any) -> bool:
        return isinstance(model, nn.Module)

    def send(self, x: Tensor) -> Any:
        """The model's own output for one batch, which is in the form that it takes."""
        self.count(len(x))
        return self.module(x)

    def count(self, images: int) -> None:
        if self.queries + images > self.limit:
            raise OutOfQueries
        self.queries += images

    def fingerprint(self) -> str:
        """SHA-256 of the structure and the weights. It cannot see code."""
        weights = [value for value in self.module.state_dict().values() if torch.is_tensor(value)]
        structure = repr([(path, type(m).__name__) for path, m in self.module.named_modules()])
        return digest(torch.tensor(list(structure.encode())), *weights)

    @property
    def device(self) -> torch.device | None:
        """That of the weights, if there are any."""
        return next((t.device for t in (*self.module.parameters(), *self.module.buffers())), None)

    def connect(self, x: Tensor, y: Tensor, classes: int | None, batch_size: int) -> None:
        """Learn how the model is called, from images `x` with labels `y`.

        If `classes` is given, a model with fewer is an `Error`.
        """
        self.batch_size, least, classes = batch_size, classes or 2, classes or int(y.max()) + 1
        self.unused = unused_copy(self.module) if self.unused is None else self.unused
        with same_draws(), torch.no_grad():
            output, size = self._find_convention(x)
            options = readouts(output, size, classes, least, self.names)
            if len(options) > 1 or options[0].form == "probability":
                # Blends lie near boundaries, where two heads that both fit the labels differ.
                x, y = x[:_PROBE_IMAGES], y[:_PROBE_IMAGES]
                answers = [self._outputs(part) for part in (x, (x + x.roll(1, 0)) / 2)]
                batches = [batch for part in answers for batch in part]
                seen = [readouts(out, size, classes, least, self.names) for out, size, _ in batches]
                # One value outside [0, 1] shows that a part is a logit.
                options = [min(same, key=lambda r: r.form) for same in zip(*seen, strict=True)]
                labels = [
                    torch.cat([r(out, size)[:kept].argmax(1) for out, size, kept in batches]).cpu()
                    for r in options
                ]
                options = [
                    choose(options, torch.stack(labels), y.cpu(), len(self.names) or classes)
                ]
        self.readout, self.classes = options[0], options[0].classes
        if self.readout.form == "labels":
            self.offers = Access.LABELS

    def make_room_for(self, label: int) -> None:
        """Make sure that the model has that class. One of bare labels is taken to."""
        if self.readout.form == "labels" and not self.names:
            self.classes = max(self.classes, label + 1)
            self.readout = replace(self.readout, classes=self.classes)
        last = self.classes - 1
        require(label <= last, f"there is no class {label}: the model's classes are 0 to {last}")

    def _find_convention(self, x: Tensor) -> tuple[Any, int]:
        """Find the precision and the batch sizes that the model takes. Returns one output, and
        the size of its batch.
        """
        weights = (weight.dtype for weight in self.module.parameters())
        own = [dtype for dtype in weights if dtype in self.dtypes][:1]
        failures: list[Exception] = []

        def attempt(size: int) -> Any:
            try:
                return self.send(self._as_input(x[torch.arange(size) % len(x)]))
            except Exception as error:
                failures.append(error)
                return error

        for size in (min(3, self.batch_size), *self.fixed_batches):
            for dtype in dict.fromkeys([*own, *self.dtypes]):
                self.dtype = dtype
                if isinstance(output := attempt(size), Exception):
                    continue
                self.least = 1
                if size == 1 or (self.fixed_batches and isinstance(attempt(1), Exception)):
                    # Either the batch is fixed, or a batch of one is squeezed away inside.
                    self.least = size
                    if size >= self.batch_size or isinstance(attempt(size + 1), Exception):
                        self.batch_size = size
                return output, size
        cause = first_line(failures[0])
        raise Error(f"the model fails on images of shape {list(x.shape[1:])}: {cause}")

    def _as_input(self, x: Tensor) -> Tensor:
        if self.normalisation:
            x = (x - self.normalisation[0].to(x)) / self.normalisation[1].to(x)
        return x.to(self.dtype).contiguous()

    def _batches(self, x: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Batches that the model takes, each with the number of its rows that are not padding."""
        for part in x.split(self.batch_size) if len(x) > self.batch_size else [x]:
            kept = len(part)
            if kept < self.least:
                part = part[torch.arange(self.least) % kept]
            yield self._as_input(part), kept

    def _outputs(self, x: Tensor) -> list[tuple[Any, int, int]]:
        return [(self.send(part), len(part), kept) for part, kept in self._batches(x.clone())]

    def __call__(self, x: Tensor) -> Tensor:
        scores = []
        for part, kept in self._batches(x):
            rows = self.readout(self.send(part), len(part))
            scores.append(rows if kept == len(part) else rows[:kept])
            deadline.check()
        return (scores[0] if len(scores) == 1 else torch.cat(scores)).to(x.device)

    @property
    def has_detector(self) -> bool:
        return isinstance(self.module, Rejects)

    def rejects(self, x: Tensor) -> Tensor:
        """bool `[N]`; all False without a detector."""
        if not self.has_detector:
            return torch.zeros(len(x), dtype=torch.bool, device=x.device)
        return torch.cat([rejections(self.module, part)[:kept] for part, kept in self._batches(x)])

    def proves(self, threat: Threat) -> bool:
        """Whether the model has proofs for `threat` that are about the audited pixels."""
        module: Any = self.module
        has_proofs = isinstance(module, Certifies) and getattr(module, "has_proofs", True)
        knows_threat = getattr(module, "proves", lambda _: True)
        return bool(has_proofs and not self.normalisation and knows_threat(str(threat)))

    def certify(self, x: Tensor, threat: Threat) -> Tensor:
        module: Any = self.module
        parts = [
            module.certify(part, str(threat))[:kept] for part, kept in self._batches(x.clone())
        ]
        return torch.cat(parts).to(x.device, torch.bool)

    def proved_radii(self, x: Tensor, threat: Threat) -> Tensor:
        module: Any = self.module
        parts = [module.radius(part, threat.norm)[:kept] for part, kept in self._batches(x.clone())]
        return torch.cat(parts).double().cpu()

    @contextmanager
    def allowed(self, queries: float) -> Iterator[None]:
        """In here, asking for more than that many queries raises `OutOfQueries`."""
        before, self.limit = self.limit, min(self.limit, self.queries + queries)
        try:
            yield
        finally:
            self.limit = before

    @contextmanager
    def without_memory(self) -> Iterator[None]:
        """In here, the model is as it was before its first call, if it could be copied."""
        module, fresh = self.module, None if self.unused is None else unused_copy(self.unused)
        self.module = module if fresh is None else fresh
        try:
            yield
        finally:
            self.module = module


def unused_copy(module: nn.Module) -> nn.Module | None:
    """A copy that shares the weights and nothing else."""
    with suppress(Exception):
        return copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    return None


def _sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else ()


def normalisation(mean: Any, std: Any, channels: int) -> tuple[Tensor, Tensor] | None:
    """`mean` and `std`, each one number or one for each channel, shaped to apply to images."""
    if mean is None and std is None:
        return None
    try:
        shift, scale = (
            torch.tensor(default if given is None else given).double().view(-1, 1, 1)
            for given, default in ((mean, 0), (std, 1))
        )
    except (TypeError, ValueError, RuntimeError):
        raise Error("mean and std must each be a number, or a list of numbers") from None
    require(
        {len(shift), len(scale)} <= {1, channels},
        f"mean and std need one number, or one for each of the {channels} channels",
    )
    require(shift.isfinite().all() and (scale > 0).all(), "mean must be finite, and std above 0")
    return shift.float(), scale.float()
