"""The atlas as tensors: flat charts in a shared orthonormal basis.

Sizes: n pixels, D basis vectors, G charts in all (class by class), rank r.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from preimage.runtime.kernels import eigh, linear

MAX_SIGMA = 0.995
UNIT_ROUNDOFF = 2.0**-24
# Up to this many terms in all, each sum's worst case costs under 0.1 points of proved accuracy.
_WORST_CASE_TERMS = 1024


@dataclass(frozen=True, eq=False)
class Charts:
    classes: int
    mean: Tensor
    """`[n]`, the origin of the basis."""
    basis: Tensor | None
    """`[D, n]` with orthonormal rows; None where the charts use the pixels themselves."""
    centres: Tensor
    """`[G, D]`, the μ of each chart."""
    directions: Tensor
    """`[G, r, D]`, the W of each chart."""

    @property
    def per_class(self) -> int:
        return len(self.centres) // self.classes

    @property
    def rank(self) -> int:
        return self.directions.shape[1]

    def to_basis(self, vectors: Tensor) -> Tensor:
        """`[..., n] -> [..., D]`."""
        if self.basis is None:
            return vectors
        return linear(vectors.flatten(0, -2), self.basis).unflatten(0, vectors.shape[:-1])

    def to_pixels(self, vectors: Tensor) -> Tensor:
        """`[..., D] -> [..., n]`."""
        if self.basis is None:
            return vectors
        return linear(vectors.flatten(0, -2), self.basis.T).unflatten(0, vectors.shape[:-1])

    def coordinates(self, pixels: Tensor) -> Tensor:
        return self.to_basis(pixels - self.mean)

    @cached_property
    def sigma_squared(self) -> Tensor:
        """`[G, r]`. Meaningful once the rows of W are orthogonal."""
        return self.directions.square().sum(-1)

    @cached_property
    def curvature(self) -> Tensor:
        """`[G]`, the largest σ² of each chart."""
        return functional.pad(self.sigma_squared, (0, 1)).amax(1)

    @cached_property
    def pixel_directions(self) -> Tensor:
        """`[G, r, n]`."""
        return self.to_pixels(self.directions)

    @cached_property
    def pixel_columns(self) -> Tensor:
        """`[G × n, r]`, from which a few pixels of a chart are quick to gather."""
        return self.pixel_directions.mT.flatten(0, 1).contiguous()

    @cached_property
    def column_lengths(self) -> Tensor:
        """`[G, n]`: the length of each pixel's column of W."""
        return self.pixel_directions.square().sum(1).sqrt()

    @cached_property
    def pixel_centres(self) -> Tensor:
        return self.to_pixels(self.centres)

    @cached_property
    def rows(self) -> Tensor:
        """`[G, r + 1, D]`. With `offsets`, they map a point y to W(y − μ) and ‖μ‖² − 2 μ·y."""
        return torch.cat([self.directions, -2 * self.centres[:, None]], 1)

    @cached_property
    def columns(self) -> Tensor:
        """`[G × D, r + 1]`: the columns of each chart's `rows`."""
        return self.rows.mT.flatten(0, 1).contiguous()

    @cached_property
    def offsets(self) -> Tensor:
        along = (self.centres[:, None] * self.directions).sum(-1)
        return torch.cat([-along, self.centres.square().sum(1, keepdim=True)], 1)

    @cached_property
    def _by_row(self) -> tuple[Tensor, Tensor]:
        # With the charts innermost, the sum over a chart's rows runs on whole vector registers.
        return self.rows.transpose(0, 1).flatten(0, 1).contiguous(), self.offsets.T.flatten()

    def project(self, points: Tensor) -> Tensor:
        """Every chart's rows applied to `points [N, D]`: `[N, r + 1, G]`."""
        return linear(points, *self._by_row).unflatten(1, (self.rank + 1, -1))

    def scores(self, points: Tensor) -> Tensor:
        """`[N, G]`: each chart's loss q, less the squared length of the point, which all share."""
        projected = self.project(points)
        return projected[:, -1] - projected[:, :-1].square_().sum(1)

    def combine(self, chosen: Tensor, weights: Tensor) -> Tensor:
        """Wᵀ `weights [..., r]` for the `chosen [...]` charts: `[..., D]`."""
        if not self.rank:
            return weights.new_zeros(*chosen.shape, self.centres.shape[1])
        index = chosen.reshape(-1, 1) * self.rank + torch.arange(self.rank, device=chosen.device)
        table, weights = self.directions.flatten(0, 1), weights.flatten(0, -2)
        combined = functional.embedding_bag(index, table, per_sample_weights=weights, mode="sum")
        return combined.unflatten(0, chosen.shape)

    def rounding_margin(self, reach: Tensor) -> Tensor:
        """`[N]`: a margin in Δ that covers the float32 rounding of the forward pass and of a proof,
        anywhere within the L2 distance `reach [N]` of the mean image.
        """
        lengths = len(self.mean), self.centres.shape[1], self.rank
        growth = 1 if sum(lengths) <= _WORST_CASE_TERMS else 0.5
        roundings = sum(length**growth for length in lengths) + 8
        size = reach + self.offsets[:, -1].max().sqrt()
        return 2 * roundings * UNIT_ROUNDOFF * (size.square() + 1)

    @cached_property
    def with_float64(self) -> "Charts":
        """These charts on a device that has float64, which proofs need. Apple's GPUs have none."""
        names = "mean", "basis", "centres", "directions"
        moved = {name: part.cpu() for name in names if (part := vars(self)[name]) is not None}
        return replace(self, **moved) if self.mean.is_mps else self

    def orthogonalised(self) -> "Charts":
        """The nearest atlas that the proofs hold for: rounding leaves rows only near orthogonal."""
        like = self.centres
        basis = None if self.basis is None else orthonormal(self.basis.cpu().double()).to(like)
        directions = limit_sigma(self.directions.cpu().double())[1].flip(1).to(like)
        return replace(self, basis=basis, directions=directions)


def limit_sigma(directions: Tensor) -> tuple[Tensor, Tensor]:
    """A rotation `[G, r, r]` and orthogonal rows `[G, r, D]`, whose product is `directions` with
    each σ cut to `MAX_SIGMA`.
    """
    variances, rotation = eigh(directions @ directions.mT)
    if rotation.numel():
        # Each sign is fixed, so that a latent means the same on every machine.
        rotation = rotation * rotation.gather(1, rotation.abs().argmax(1, keepdim=True)).sign()
    limit = (MAX_SIGMA / variances.clamp(min=1e-30).sqrt()).clamp(max=1)
    return rotation, limit[..., None] * (rotation.mT @ directions)


def orthonormal(rows: Tensor) -> Tensor:
    """Gram–Schmidt on `rows [D, n]`, by a Cholesky factor."""
    factor = torch.linalg.cholesky(linear(rows, rows))
    identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    return linear(torch.linalg.solve_triangular(factor, identity, upper=False), rows.T)
