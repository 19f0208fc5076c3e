"""Why a model is no better than chance on clean images."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from preimage.auditing.results.statistics import is_clearly_above
from preimage.targets.calls import scores_of
from preimage.targets.target import Target, normalisation

_NORMALISATIONS = {
    1: {"MNIST's": ([0.1307], [0.3081]), "the range -1 to 1": ([0.5], [0.5])},
    3: {
        "ImageNet's": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        "CIFAR-10's": ([0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.262]),
        "the range -1 to 1": ([0.5], [0.5]),
    },
}
_CAFFE = [103.939 / 255, 116.779 / 255, 123.68 / 255]


def is_near_chance(accuracy: float, classes: int) -> bool:
    return accuracy <= 1 / classes + 0.1 * (1 - 1 / classes)


def find_cause(target: Target, x: Tensor, y: Tensor) -> str | None:
    """A sentence on the usual mishap whose remedy restores the most accuracy, if any does."""
    for count in (8, min(100, max(8, 16 * target.batch_size))):
        labels = scores_of(target, x[:count]).argmax(1)
        if not is_near_chance(
            float((labels == y[:count]).float().mean()) - 2 / count, target.classes
        ):
            return None
    x, y = x[:count], y[:count]
    results = dict(_class_orders(labels, y, target.classes))
    given = target.normalisation
    try:
        for name, change, target.normalisation in _inputs(x.shape[1], given):
            # A model that checks its input refuses other scales.
            with suppress(Exception):
                results[name] = float((scores_of(target, change(x)).argmax(1) == y).float().mean())
    finally:
        target.normalisation = given
    # The simplest remedy comes first, and a later one must do clearly better.
    best = max(results.values())
    name = next(name for name, accuracy in results.items() if accuracy >= best - 0.05)
    if not is_clearly_above(best, len(x), max(1 / target.classes, 0.15) + 0.05):
        return None
    return f"Clean accuracy on {len(x)} images rises to {results[name]:.0%} with {name}."


def _inputs(
    channels: int, given: tuple[Tensor, Tensor] | None
) -> Iterator[tuple[str, Callable[[Tensor], Tensor], tuple[Tensor, Tensor] | None]]:
    scales: dict[str, tuple[Tensor, Tensor] | None] = {"no normalisation": None} if given else {}
    for name, (mean, std) in _NORMALISATIONS.get(channels, {}).items():
        scales[f"normalisation to {name} (mean {mean}, std {std})"] = normalisation(
            mean, std, channels
        )
    scales[f"pixels from 0 to 255 (mean 0, std {1 / 255:.6f})"] = normalisation(
        0, 1 / 255, channels
    )
    for name, scale in scales.items():
        yield name, torch.clone, scale
    if channels == 3:
        scales["Caffe's normalisation of pixels from 0 to 255"] = normalisation(_CAFFE, 1 / 255, 3)
        yield "the channels in BGR order", lambda x: x.flip(1), given
        for name, scale in scales.items():
            yield f"the channels in BGR order, and {name}", lambda x: x.flip(1), scale


def _class_orders(labels: Tensor, y: Tensor, classes: int) -> Iterator[tuple[str, float]]:
    """The best one-to-one order of the classes. Each half of the images scores the other's."""
    from scipy.optimize import linear_sum_assignment

    def matching(rows: slice) -> Tensor:
        counts = torch.zeros(classes, classes + 1)
        counts.index_put_((y[rows].cpu(), labels[rows].cpu()), torch.tensor(1.0), accumulate=True)
        return torch.from_numpy(linear_sum_assignment(counts, maximize=True)[1])

    for shift in (1, -1):
        yield f"every label changed by {shift:+}", float((labels == y + shift).float().mean())
    first, second = slice(len(y) // 2), slice(len(y) // 2, None)
    hits = [
        matching(a)[y[b].cpu()] == labels[b].cpu() for a, b in [(first, second), (second, first)]
    ]
    order = matching(slice(None))
    shown = ", ".join(f"{own} is its {order[own]}" for own in y.unique().tolist()[:10])
    yield f"the model's own class order (label {shown})", float(torch.cat(hits).float().mean())
