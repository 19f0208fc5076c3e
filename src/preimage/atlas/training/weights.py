"""An atlas while it is being trained."""

import torch
from torch import Tensor, nn

from preimage.atlas.charts import Charts, limit_sigma, orthonormal

_STEPS_BETWEEN_CONSTRAINTS = 10


class ChartWeights(nn.Module):
    steps: Tensor

    def __init__(self, start: Charts) -> None:
        super().__init__()
        self.classes, self.mean = start.classes, start.mean
        self.centres, self.directions = nn.Parameter(start.centres), nn.Parameter(start.directions)
        self.basis = None if start.basis is None else nn.Parameter(start.basis)
        self.register_buffer("steps", torch.tensor(0))

    def charts(self) -> Charts:
        basis = None if self.basis is None else orthonormal(self.basis)
        return Charts(self.classes, self.mean, basis, self.centres, self.directions)

    @torch.no_grad()
    def constrain(self) -> None:
        """Every few steps, bring the weights back to σ < 1 and an orthonormal basis."""
        self.steps += 1
        if self.steps % _STEPS_BETWEEN_CONSTRAINTS:
            return
        rotation, rows = limit_sigma(self.directions)
        self.directions.copy_(rotation @ rows)
        if self.basis is not None:
            self.basis.copy_(orthonormal(self.basis))

    @torch.no_grad()
    def finished(self) -> dict[str, Tensor]:
        """The tensors of an `AtlasClassifier`."""
        charts = self.charts().orthogonalised()
        return {name: part.detach() for name, part in vars(charts).items() if torch.is_tensor(part)}
