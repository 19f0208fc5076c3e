"""The statistics of randomised smoothing (Cohen, Rosenfeld and Kolter, 2019)."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

# An image is given up once it is this unlikely to be proved by the last look.
_FUTILE = 0.05


def least_share(hits: Tensor, draws: int, risk: float) -> Tensor:
    """Clopper and Pearson's bound: the true share is below it with probability at most `risk`."""
    counts = hits.cpu().double().numpy()
    bound = special.betaincinv(np.maximum(counts, 1), draws - counts + 1, risk)
    return torch.from_numpy(np.where(counts > 0, bound, 0))


def proved_radius(hits: Tensor, draws: int, risk: float, sigma: float) -> Tensor:
    """float64 `[N]`: σ Φ⁻¹ of the `least_share`, or 0 where that is no majority."""
    # Rounded down, by more than a float32 can round it up again.
    return (sigma * (1 - 1e-6) * torch.special.ndtri(least_share(hits, draws, risk))).clamp(min=0)


def looks(share: float, risk: float, most: int) -> list[int]:
    """After how many draws to test for a share above `share`. Each test gets `risk / len(looks)`.

    The first is the earliest that can succeed, and each takes about twice the draws of the last.
    """

    def earliest(count: int) -> float:
        return math.log(risk / count) / math.log(share) + 1 if share < 1 else math.inf

    count = 1
    while earliest(count + 1) * 2**count <= most:
        count += 1
    if count == 1:
        return [most] if earliest(1) <= most + 1 else []
    return [round(draws) for draws in np.geomspace(int(earliest(count)), most, count)]


def is_futile(hits: Tensor, draws: int, share: float, risk: float, most: int) -> Tensor:
    """bool `[N]`: `most` draws will hardly show a share above `share`. Giving up claims nothing."""
    best = 1 - least_share(draws - hits, draws, _FUTILE)
    return least_share((best * most).ceil(), most, risk) <= share


def has_clear_lead(counts: Tensor, risk: float) -> Tensor:
    """bool `[N]`: a two-sided binomial test tells the two leading `counts [N, classes]` apart."""
    first, second = counts.topk(2).values.cpu().numpy().T
    return torch.from_numpy(2 * special.bdtr(second, first + second, 0.5) <= risk).to(counts.device)
