"""Gradients against finite differences at the threat's scale, between any two places."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from preimage.auditing.gradients.tracer import Place, Repairs, Tracer
from preimage.targets.calls import Model, with_gradients
from preimage.targets.model_state import same_draws
from preimage.threats import Threat

_RANDOM_READOUTS = 4


@dataclass(frozen=True)
class Probe:
    """Two random points in the threat around each of a few images."""

    call: Model
    root: nn.Module
    first: Tensor
    second: Tensor

    @classmethod
    def around(cls, call: Model, root: nn.Module, x: Tensor, threat: Threat) -> "Probe":
        # A prime count, so that no other dimension is taken for the batch.
        count = next((n for n in (23, 7) if n * x[0].numel() <= 120_000), 2)
        x = x[torch.arange(count) % len(x)]
        return cls(call, root, threat.random_point(x), threat.random_point(x))


class Trace:
    """What each place holds midway between a probe's points, and how it changes between them."""

    def __init__(self, probe: Probe, repairs: Repairs) -> None:
        self.run = Tracer(probe.call, probe.root, repairs, watched=None, probing=True)
        with same_draws(), with_gradients():
            self.run.run(((probe.first + probe.second) / 2).requires_grad_().clone())
        ends = []
        for x in (probe.first, probe.second):
            run = Tracer(probe.call, probe.root, repairs, watched=self.run.values)
            with same_draws(), torch.no_grad():
                run.run(x.clone())
            ends.append(run.values)
        self.changes = {
            place: (ends[1].pop(place) - ends[0].pop(place)).float().nan_to_num(0, 0, 0)
            for place, value in self.run.values.items()
            if all(place in end and end[place].shape == value.shape for end in ends)
        }
        self.places = list(self.changes)

    def value(self, place: Place) -> Tensor:
        return self.run.values[place].detach().float()

    def before(self, place: Place) -> list[Place]:
        """The earlier places that depend on the image."""
        return [p for p in self.places[: self.places.index(place)] if self.changes[p].any()]

    def fidelities(self, end: Place) -> dict[Place, float]:
        """For each earlier place: the cosine between the change at `end`, and the change there that
        the gradient predicts. It is 0 without a gradient, and NaN where that is not finite.
        """
        sources, output = self.before(end), self.run.live[end]
        if not sources:
            return {}
        change = _centred(self.changes[end])
        size = change.flatten(1).double().norm(dim=1)
        moved = size > 0
        direction = change / size.clamp(min=1e-30).view(-1, *[1] * (change.dim() - 1))
        readouts = [
            direction,
            *(_centred(torch.randn_like(change)) for _ in range(_RANDOM_READOUTS)),
        ]
        rows = torch.stack([self._predicted(output, w.to(output), sources) for w in readouts])
        rows = (rows / size)[..., moved]
        # A random readout has the predicted change's length as its standard deviation.
        cosines = rows[0].mean(-1) / rows[1:].square().mean((0, 2)).sqrt().clamp(min=1e-200)
        return dict(zip(sources, cosines.clamp(max=1).tolist(), strict=True))

    def _predicted(self, output: Tensor, readout: Tensor, sources: list[Place]) -> Tensor:
        """`[sources, N]`: the change in `output · readout` that each source's change implies."""
        leaves = [self.run.values[place] for place in sources]
        try:
            gradients = torch.autograd.grad(output, leaves, readout, True, allow_unused=True)
        except RuntimeError:
            gradients = (None,) * len(leaves)  # type: ignore[assignment]
        predicted = readout.new_zeros(len(sources), len(readout), dtype=torch.float64)
        for row, (place, gradient) in enumerate(zip(sources, gradients, strict=True)):
            if gradient is not None:
                predicted[row] = (gradient * self.changes[place]).flatten(1).sum(1)
        return predicted


def _centred(values: Tensor) -> Tensor:
    """What all of a row's scores share decides nothing."""
    return (
        values - values.mean(1, keepdim=True)
        if values.dim() == 2 and values.shape[1] > 1
        else values
    )


def cosine(first: Tensor, second: Tensor) -> float:
    first, second = first.flatten().double(), second.flatten().double()
    return float((first @ second / (first.norm() * second.norm()).clamp(min=1e-200)).nan_to_num())
