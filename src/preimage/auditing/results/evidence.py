"""What an audit has found so far."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from preimage.auditing.job import Job
from preimage.shards.result_store import Result


@dataclass
class Evidence:
    job: Job
    x: Tensor
    y: Tensor
    """The true labels."""
    shards: list[Tensor]
    """The images of each. Those of the target class are in none."""
    notes: list[str]
    results: dict[int, Result] = field(default_factory=dict)
    """Of the finished shards, by number, without their images."""
    queries: int = 0
    """Those that were asked outside the finished shards."""
    dependence: str | None = None
    """What the model's answers depend on besides the image."""
    cause: str | None = None
    """Why its clean accuracy is near chance."""
    stopped_by: str | None = None

    def __post_init__(self) -> None:
        self.adversarials, self.levels = self.x.clone(), torch.zeros_like(self.x, dtype=torch.uint8)

    def add(self, number: int, result: Result) -> None:
        tensors, index = dict(result.tensors), self.shards[number]
        self.adversarials[index] = tensors.pop("adversarials").to(self.x)
        self.levels[index] = tensors.pop("levels")
        del tensors["probes"], tensors["answers"]
        self.results[number] = Result(result.values, tensors)

    @property
    def in_order(self) -> list[Result]:
        return [self.results[number] for number in sorted(self.results)]

    @property
    def finished(self) -> Tensor:
        """The images that got the full audit, in the order of `column`."""
        return torch.cat([self.shards[0][:0], *(self.shards[n] for n in sorted(self.results))])

    def column(self, name: str) -> Tensor:
        return torch.cat([result.tensors[name] for result in self.in_order] or [torch.zeros(0)])

    def mean(self, name: str) -> float:
        return mean(self.column(name))

    def values(self, name: str) -> list[Any]:
        """What each finished shard that has it says."""
        return [result.values[name] for result in self.in_order if name in result.values]

    def totals(self, name: str, count: int) -> list[int]:
        return [sum(figures[place] for figures in self.values(name)) for place in range(count)]


def mean(values: Tensor) -> float:
    return float(values.double().sum()) / max(len(values), 1)
