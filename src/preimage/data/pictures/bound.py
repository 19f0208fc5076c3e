"""How far a change to a file's pixels can move its prepared image."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 1 / 255
FLOAT_STEP = 1e-6
"""Above the error of a few float32 operations on values in [0, 1]."""


@dataclass
class Bound:
    """A change of size d < `limit` moves the prepared image by at most `gain` · d + `slack`.

    Each step of a preparation adds itself to the bound, in order.
    """

    order: float | None = None
    """The p of the norm, or 0 for changes to a few pixels, whether scattered or in a square.
    None if no bound is wanted, or if a step has none."""
    gain: float = 1
    slack: float = 0
    limit: float = math.inf
    is_depth_assumed: bool = False
    """The image has over 8 bits, and only its own values told how many."""

    @property
    def holds(self) -> bool:
        return self.order is not None

    def drop(self) -> None:
        """A step that has no bound."""
        self.order = None

    def scale(self, norm: float) -> None:
        """A linear step with this operator norm."""
        if self.order:
            self.gain *= norm
            self.slack *= norm

    def mix(self, matrix: ArrayLike) -> None:
        """A step that applies `matrix` to the channels of each pixel."""
        if self.order:
            self.scale(float(np.linalg.norm(np.asarray(matrix), self.order)))

    def round(self, count: int, step: float = LEVEL) -> None:
        """Rounding `count` values, which can move each a `step` further from its counterpart."""
        if self.order:
            self.slack += (step + FLOAT_STEP) * count ** (1 / self.order)

    def branch(self, moves: ArrayLike) -> None:
        """A decision that stands unless values move by all of `moves`."""
        if self.order:
            distance = float(np.linalg.norm(np.ravel(moves).astype(float), self.order))
            self.limit = min(self.limit, (distance * (1 - FLOAT_STEP) - self.slack) / self.gain)
        elif self.holds:
            values = np.asarray(moves)
            pixels = int(np.count_nonzero(values.any(2) if values.ndim == 3 else values))
            # The side of a square of fewer pixels than that, which serves as a count too.
            self.limit = min(self.limit, math.isqrt(max(pixels - 1, 0)))

    def radius(self, prepared_radius: float) -> float | None:
        """The radius for the file, given the one that is proved for its prepared image."""
        if not self.holds:
            return None
        return max(0.0, min((prepared_radius - self.slack) / self.gain, self.limit))
