"""The atlas as a scikit-learn classifier."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from preimage.data.dataset import Data
from preimage.data.pictures.preparation import Preparation
from preimage.data.sources.arrays import Array, channels_first
from preimage.errors import Error, needing
from preimage.models.training import train

with needing("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

_SMALLEST_SIDE = 6


class _BadInput(Error, ValueError):
    """scikit-learn's tools expect a ValueError."""


class Estimator(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`X` holds images, as rows of pixels or as an array `[N, H, W]` or `[N, H, W, C]`.

    Pixels outside [0, 1] are scaled by the training set's range, and `threat` is on that scale.
    Rows are square grey images if their length allows, unless `image_shape` is `(H, W)` or
    `(H, W, C)`. The other settings are those of `preimage.train`. `model_` is the trained model.
    """

    def __init__(
        self,
        threat: str | None = None,
        *,
        image_shape: tuple[int, ...] | None = None,
        encoder: str | None = None,
        charts: int | None = None,
        rank: int | None = None,
        dimensions: int | None = None,
        epochs: float | None = None,
        warp: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.threat, self.image_shape, self.random_state = threat, image_shape, random_state
        self.charts, self.rank, self.dimensions = charts, rank, dimensions
        self.encoder, self.epochs, self.warp = encoder, epochs, warp

    def fit(self, X: Any, y: Any) -> "Estimator":
        X, y = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise _BadInput("training needs 2 classes or more, but y has only one class")
        self.range_ = min(float(X.min()), 0.0), max(float(X.max()), 1.0)
        images = self._images(X)
        _, channels, height, width = images.shape
        names, preparation = tuple(map(str, self.classes_)), Preparation((channels, height, width))
        settings = {
            name: getattr(self, name) for name in ("charts", "rank", "dimensions", "epochs")
        }
        self.model_ = train(
            Data(images, torch.from_numpy(labels).long(), names, preparation),
            self.threat,
            encoder=self.encoder,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            progress=False,
            # Features in a row have no neighbours to be warped into.
            warp=0 if self.warp is None and height == 1 else self.warp,
            **settings,
        )
        return self

    def _images(self, X: Array) -> Tensor:
        size, (low, high) = math.prod(X.shape[1:]), self.range_
        side = math.isqrt(size)
        of_a_row = (side, side) if side * side == size and side >= _SMALLEST_SIDE else (1, size)
        shape = self.image_shape or (of_a_row if X.ndim == 2 else X.shape[1:])
        if math.prod(shape) != size:
            raise _BadInput(f"images of shape {shape} do not have {size} values")
        scaled = (X.astype(np.float32) - low) / (high - low)
        return torch.from_numpy(channels_first(scaled.reshape(-1, *shape), "X").clip(0, 1))

    def _scores(self, X: Any) -> Tensor:
        check_is_fitted(self)
        images = self._images(validate_data(self, X, allow_nd=True, reset=False))
        return self.model_(images).double()

    def decision_function(self, X: Any) -> Array:
        """Minus each class's inversion loss; with two classes, the second's lead."""
        scores = self._scores(X).numpy()
        return scores if len(self.classes_) > 2 else scores[:, 1] - scores[:, 0]

    def predict(self, X: Any) -> Array:
        winners = self._scores(X).argmax(1).numpy()
        return self.classes_[winners]

    def predict_proba(self, X: Any) -> Array:
        """Calibrated by a temperature that was fitted on held-out training images."""
        scores = self._scores(X)
        return self.model_.probabilities(scores).numpy()
