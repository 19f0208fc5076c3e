"""The paper's protocols: how each cell is measured."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from preimage import attacks
from preimage.attacks.batches import Attack, propose
from preimage.attacks.gradient import margin_pgd
from preimage.attacks.losses import Loss, cross_entropy, hinge
from preimage.auditing.api import audit
from preimage.data.dataset import Data
from preimage.models.evaluation import evaluate
from preimage.models.loader import load
from preimage.paper import cells, columns
from preimage.paper.cells import Cell
from preimage.paper.central_idea import class_losses, familiar_mistake
from preimage.paper.substitutes import substitute_network
from preimage.runtime.kernels import parse_device
from preimage.shards.result_store import Result
from preimage.targets.calls import Model, scores_of
from preimage.targets.model_state import all_seeded
from preimage.threats import Threat

SOLVER_STEPS = (5, 10, 25, 50, 100, 150, 200)
_BATCH_SIZE = 500
# The paper's losses are means over 784 pixels on [-1, 1].
_PAPER_HINGE = partial(hinge, scale=4 / 784)


@dataclass
class Experiment:
    test_sets: dict[str, Data]
    seed: int
    device: str | torch.device
    _models: dict[tuple[str, str], nn.Module] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        # A worker loads the bundled models for itself.
        return vars(self) | {"_models": {}}

    def model(self, data: str, column: str) -> Any:
        if (data, column) not in self._models:
            self._models[data, column] = columns.build(data, column).to(parse_device(self.device))
        return self._models[data, column]

    def split(self, data: str) -> tuple[Data, Data]:
        """The images that black-box attacks are scored on, and the substitute's holdout."""
        return self.test_sets[data].hold_out(cells.HOLDOUT, self.seed)

    def _placed(self, data: Data) -> tuple[Tensor, Tensor]:
        device = parse_device(self.device)
        return data.images.to(device), data.labels.to(device)

    def train_substitute(self, data: str, column: str, name: str, rounds: int) -> Result:
        seeds, _ = self._placed(self.split(data)[1])
        started = time.perf_counter()
        with all_seeded(self.seed, "substitute", name):
            network = attacks.train_substitute(
                self.model(data, column), seeds, network=substitute_network(name), rounds=rounds
            )
        weights = {key: tensor.cpu() for key, tensor in network.state_dict().items()}
        return Result({"seconds": time.perf_counter() - started}, weights)

    def measure(self, cell: Cell, images: int, substitute: dict[str, Tensor] | None) -> Result:
        source = self.split(cell.data)[0] if cell.substitute else self.test_sets[cell.data]
        data, started = source.sample(images, self.seed), time.perf_counter()
        with all_seeded(self.seed, cell):
            values = self._values(cell, data, substitute)
        return Result(values | {"images": len(data), "seconds": time.perf_counter() - started})

    def _values(self, cell: Cell, data: Data, weights: dict[str, Tensor] | None) -> dict[str, Any]:
        model, (x, y) = self.model(cell.data, cell.column), self._placed(data)
        if cell.measure == cells.PROVED:
            return {"accuracy": evaluate(model, data, cell.threat).certified_accuracy}
        if cell.measure == cells.AUDIT:
            effort = "quick" if cell.column == columns.DEFENSE_GAN else "standard"
            report = audit(model, x, y, cell.threat, seed=self.seed, effort=effort)
            if report.stopped_by:
                raise KeyboardInterrupt
            found = {"status": report.status, "masked": report.masked}
            return {"accuracy": report.robust_accuracy, **found}
        if cell.measure in (cells.NO_PRIOR, cells.SOLVER_RUN):
            return self._solver_run(cell, x, y)
        point = x if cell.measure == cells.CLEAN else self._attacked(cell, x, y, weights)
        if cell.measure == cells.LOSSES:
            return class_losses(model, x, point, y, _BATCH_SIZE)
        is_right = scores_of(model, point, _BATCH_SIZE).argmax(1) == y
        return {"accuracy": float(is_right.double().mean())}

    def _attacked(
        self, cell: Cell, x: Tensor, y: Tensor, weights: dict[str, Tensor] | None
    ) -> Tensor:
        threat = Threat.parse(cell.threat)
        seen: Model
        loss: Loss = cross_entropy
        if cell.substitute and weights:
            network = substitute_network(cell.substitute)
            network.load_state_dict(weights)
            seen = network.to(x.device).requires_grad_(False).eval()
        else:
            seen = model = self.model(cell.data, cell.attacked)
            if cell.uses_bpda:
                seen = attacks.bpda(model, {"defence": "identity"})
            if cell.column in columns.INVERTING:
                loss = _PAPER_HINGE
        return propose(_attack(cell, seen, loss, threat), x, y, threat, _BATCH_SIZE)

    def _solver_run(self, cell: Cell, x: Tensor, y: Tensor) -> dict[str, Any]:
        """One run of the published solver holds every smaller N and T as a prefix."""
        beta = 0 if cell.measure == cells.NO_PRIOR else None
        settings = {"solver": "paper", "beta": beta, "seed": self.seed + cell.repeat}
        model: Any = load(f"{cell.data}-gan", device=x.device, **settings)
        best = model.history(x, SOLVER_STEPS).cummin(3).values
        grid = (best.argmin(2) == y[:, None, None]).double().mean(0).tolist()
        return {"accuracy": grid[-1][-1], "by_steps_and_starts": grid}


def _attack(cell: Cell, seen: Model, loss: Loss, threat: Threat) -> Attack:
    if cell.measure == cells.FGSM:
        return partial(attacks.fgsm, seen, loss=loss) if cell.steps else lambda x, *_: x
    if cell.measure == cells.MARGIN_PGD:
        return partial(margin_pgd, seen)
    if cell.measure == cells.LOSSES:
        return partial(familiar_mistake, seen)
    size = threat.radius / 10 if cell.measure == cells.LONG_PGD else cells.STEP_SIZE
    return partial(attacks.pgd, seen, steps=cell.steps, step_size=size, loss=loss, confidence=None)
