"""Surrogates for a stage that has no useful gradient: the identity, or a fitted function."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.attacks.transfer import small_network
from preimage.auditing.gradients.fidelity import Probe
from preimage.auditing.gradients.tracer import Place, Repairs, Tracer
from preimage.runtime.kernels import linear
from preimage.runtime.training_loop import Run, adam, descend, fit, one_cycle
from preimage.targets.calls import with_gradients
from preimage.targets.model_state import same_draws
from preimage.threats import Threat

_MOST_VALUES = 30_000_000
_MOST_LINEAR_INPUTS = 3200
_FIT_STEPS = 250


class Identity(nn.Module):
    description = "the identity"

    def __init__(self, gain: float, shape: torch.Size) -> None:
        super().__init__()
        self.gain, self.shape = gain, shape

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * x.reshape(-1, *self.shape)


class _LinearMap(nn.Module):
    """The stage's mean Jacobian. It is exact for a resize, a shuffle or a change of basis."""

    description = "a fitted linear map"

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        super().__init__()
        self.shape = outputs.shape[1:]
        a, b = (values.flatten(1) - values.flatten(1).mean(0) for values in (inputs, outputs))
        gram = linear(a.T, a.T)
        gram.diagonal().add_(1e-3 * gram.diagonal().mean() + 1e-12)
        self.weight = torch.linalg.solve(gram, linear(a.T, b.T)).T

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.flatten(1), self.weight).view(-1, *self.shape)


class _Local(nn.Module):
    """Any curve on each pixel, plus a small linear filter, at another size if need be."""

    def __init__(self, channels: int, shape: torch.Size) -> None:
        super().__init__()
        self.size = shape[1:]
        self.filter = nn.Conv2d(channels, shape[0], 3, padding=1)
        self.curve = nn.Sequential(
            nn.Conv2d(channels, 32, 1), nn.Tanh(), nn.Conv2d(32, shape[0], 1)
        )
        nn.init.zeros_(self.filter.weight)
        for weight in self.curve[0].parameters():
            nn.init.normal_(weight, std=2 / channels**0.5)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.size:
            x = functional.interpolate(x, self.size, mode="bilinear")
        result: Tensor = self.filter(x) + self.curve(x)
        return result


class _Fitted(nn.Module):
    description = "a fitted network"

    def __init__(
        self, network: nn.Module, inputs: Tensor, outputs: Tensor, batch_size: int
    ) -> None:
        super().__init__()
        self.network = network.to(inputs)
        self.shift, self.spread = float(inputs.mean()), float(inputs.std()) + 1e-12
        self.gain, centre = float(outputs.std()) + 1e-12, outputs.mean()
        optimizer = adam(network.parameters(), 1e-2)

        def step(batch: Tensor, done: float) -> Tensor:
            error = (self(inputs[batch]) + centre - outputs[batch]) / self.gain
            return descend(optimizer, error.square().mean(), one_cycle(done))

        sizes = {"examples": len(inputs), "batch_size": batch_size, "steps": _FIT_STEPS}
        fit("surrogate", step, network, [optimizer], run=Run(), **sizes)
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.gain * self.network((x - self.shift) / self.spread)
        return result


def examples(
    probe: Probe,
    repairs: Repairs,
    places: tuple[Place, Place],
    x: Tensor,
    threat: Threat,
    count: int,
) -> tuple[Tensor, Tensor]:
    """What the two `places` hold, for about `count` random points in the threat around `x`."""
    size, values = len(probe.first), 0
    found: list[list[Tensor]] = []
    while len(found) * size < count and values < _MOST_VALUES:
        points = threat.random_point(x[torch.randint(len(x), (size,))])
        run = Tracer(probe.call, probe.root, repairs, watched=places)
        with same_draws(), torch.no_grad():
            run.run(points)
        found.append([run.values[place].float().nan_to_num(0, 0, 0) for place in places])
        values += sum(part.numel() for part in found[-1])
    inputs, outputs = map(torch.cat, zip(*found, strict=True))
    return inputs, outputs


def fitted(inputs: Tensor, outputs: Tensor) -> Iterator[nn.Module]:
    """Each kind of surrogate that suits these shapes, the cheapest first."""
    if inputs[0].numel() <= min(_MOST_LINEAR_INPUTS, len(inputs)):
        yield _LinearMap(inputs, outputs)
    if inputs.dim() != 4:
        return
    with with_gradients():
        if outputs.dim() == 4:
            batch_size = max(1, min(16, 100_000 // outputs[0].numel()))
            network: nn.Module = _Local(inputs.shape[1], outputs.shape[1:])
        else:
            batch_size = max(2, min(64, 300_000 // inputs[0].numel()))
            layers = small_network(inputs.shape[1:], outputs[0].numel())
            network = nn.Sequential(layers, nn.Unflatten(1, tuple(outputs.shape[1:])))
        surrogate = _Fitted(network, inputs, outputs, batch_size)
    yield surrogate
