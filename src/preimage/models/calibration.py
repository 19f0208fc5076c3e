"""The temperature that turns a model's scores into probabilities."""

import torch
from torch import Tensor
from torch.nn import functional

_CANDIDATES = 81
_MOST_SCORES = 300_000


def fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """The T for which softmax(`scores [N, classes]` / T) best predicts the held-out `labels`."""
    kept = torch.arange(0, len(labels), max(1, scores.numel() // _MOST_SCORES))
    scores, labels = scores[kept].double(), labels[kept]
    scale = float(scores.std(1).mean().clamp(min=1e-9))
    temperatures = (scale * torch.logspace(-3, 1, _CANDIDATES)).tolist()
    # Platt's smoothing: with no mistake among the images, T would otherwise fall to zero.
    doubt = 1 / (len(labels) + 2)
    return float(
        min(
            temperatures,
            key=lambda t: float(
                functional.cross_entropy(scores / t, labels, label_smoothing=doubt)
            ),
        )
    )
