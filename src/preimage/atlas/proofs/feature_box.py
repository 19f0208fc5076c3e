"""Proofs behind an encoder that carries a box: one pass of the box, and the quick bound on it."""

import torch
from torch import Tensor

from preimage.atlas.charts import Charts
from preimage.atlas.encoders.base import Encoder
from preimage.atlas.proofs.quick_bounds import Screen

_BISECTIONS = 11


class FeatureBoxProver:
    """Has the `labels`, `certify` and `radius` of a `Prover`, for `x [N, C, H, W]`."""

    labels: Tensor

    def __init__(self, charts: Charts, encoder: Encoder, x: Tensor) -> None:
        self.charts, self.encoder, self.x = charts, encoder, x

    def certify(self, radius: float) -> Tensor:
        self.labels, proved = self._holds(min(radius, 1))
        # A proved box has one label throughout, so only the other images need a pass of their own.
        self.labels[~proved] = self._predict(self.x[~proved])
        return proved

    def radius(self) -> Tensor:
        self.labels = self._predict(self.x)
        # Bisecting the root of the radius is as fine at 2/255 as at 0.3.
        root = self.x.new_zeros(len(self.x))
        for index in range(_BISECTIONS):
            trial = root + 0.5 ** (index + 1)
            labels, proved = self._holds(trial.square())
            root = trial.where(proved & (labels == self.labels), root)
        return root.square()

    def _predict(self, x: Tensor) -> Tensor:
        scores = self.charts.scores(self.charts.coordinates(self.encoder(x)))
        return scores.argmin(1) // self.charts.per_class

    def _holds(self, radius: Tensor | float) -> tuple[Tensor, Tensor]:
        """The label at the centre of each box, and whether it is proved to hold throughout."""
        centre, widths = self.encoder.box(self.x, radius)
        charts, centred = self.charts, centre - self.charts.mean
        reach = torch.linalg.vector_norm(centred.abs() + widths, dim=1)
        screen = Screen(charts, charts.to_basis(centred), charts.rounding_margin(reach))
        return screen.labels, (screen.box_ratios(widths) > 1).all(1)
