"""Whether two reports are about the same data, and a paired test on the images that they share."""

import hashlib
import math

import torch
from scipy import stats
from torch import Tensor

from preimage.auditing.results.report import Report
from preimage.runtime.seeds import generator_for

_MOST_TESTED, _SHUFFLES = 200, 999
# So few of the shuffles may separate the images as well as the reports do, and no fewer.
_LEAST_AS_SEPARATE = 2


def shared_images(first: Report, second: Report) -> list[tuple[int, int]]:
    """The indices of the images that both audits finished: by their pixels, or else their files."""

    def keys(report: Report, by_file: bool) -> dict[object, int]:
        done = [outcome for outcome in report.outcomes if outcome.accuracy is not None]
        if by_file:
            return {outcome.file: outcome.index for outcome in done if outcome.file}
        pixels = report.originals.float().contiguous().numpy()
        return {hashlib.sha256(pixels[outcome.index]).digest(): outcome.index for outcome in done}

    for by_file in (False, True):
        ours, theirs = keys(first, by_file), keys(second, by_file)
        if pairs := [(index, theirs[key]) for key, index in ours.items() if key in theirs]:
            return pairs
    return []


def difference_in_data(first: Report, second: Report) -> str | None:
    """What shows that the two audits' images are no samples of one data set, if anything does."""
    shapes = [list(report.originals.shape[1:]) for report in (first, second)]
    if shapes[0] != shapes[1]:
        return f"their images have the shapes {shapes[0]} and {shapes[1]}"
    pairs = shared_images(first, second)
    labels = {(first.outcomes[i].label, second.outcomes[j].label) for i, j in pairs}
    if any(len(set(side)) < len(labels) for side in zip(*labels, strict=True)):
        return "they label the same images differently"
    if _are_separate(first.originals, second.originals):
        return "their images are not samples of the same data"
    return None


def _are_separate(first: Tensor, second: Tensor) -> bool:
    """A permutation test of the energy distance (Székely and Rizzo)."""
    random = generator_for("two samples")
    parts = [x[torch.randperm(len(x), generator=random)[:_MOST_TESTED]] for x in (first, second)]
    points = torch.cat([part.flatten(1).float() for part in parts])
    sides = zip(parts, (1, -1), strict=True)
    signs = torch.cat([torch.full([len(part)], sign / len(part)) for part, sign in sides]).double()
    orders = torch.rand(_SHUFFLES, len(signs), generator=random).argsort(1)
    splits = torch.cat([signs[None], signs[orders]])
    energies = -(splits @ torch.cdist(points, points).double() * splits).sum(1)
    return int((energies[1:] >= energies[0] - 1e-9).sum()) < _LEAST_AS_SEPARATE


def paired_p_value(first: list[float], second: list[float], are_means: bool) -> float:
    """Two-sided. An exact sign test, which on 0 and 1 is McNemar's; for means, a t-test."""
    wins = [a > b for a, b in zip(first, second, strict=True) if a != b]
    if not wins:
        return 1.0
    if are_means and len({a - b for a, b in zip(first, second, strict=True)}) > 1:
        return float(stats.ttest_rel(first, second).pvalue)
    return float(stats.binomtest(sum(wins), len(wins)).pvalue)


def median_with_interval(values: list[float]) -> tuple[float, float, float]:
    """The median, and a 95% interval for it from the order statistics."""
    ordered = [0.0, *sorted(values), math.inf]
    place = int(stats.binom.ppf(0.025, len(values), 0.5))
    return ordered[(len(values) + 1) // 2], ordered[place], ordered[-1 - place]
