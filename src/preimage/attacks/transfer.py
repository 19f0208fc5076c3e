"""The substitute attack (Papernot et al., 2017), which sees only the model's labels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.attacks.boundary import REACH, beyond, broad_noise
from preimage.attacks.gradient import climb, margin_pgd
from preimage.attacks.losses import leads
from preimage.runtime.kernels import low_precision
from preimage.runtime.training_loop import Run, adam, descend, fit, steps_for
from preimage.targets.calls import Model, checked, scores_of, with_gradients
from preimage.targets.criterion import is_right
from preimage.threats import Threat, per_image
from preimage.threats.l2 import unit

_BATCH_SIZE = 128
_MOST_QUERY_VALUES = 40_000_000
_MOST_TRIES, _MOST_LESSONS = 100, 3000
_TRANSFER: dict[str, Any] = {"steps": 12, "confidence": None}


def small_network(shape: torch.Size, classes: int) -> nn.Module:
    """A convolutional network for images of any `shape [C, H, W]`."""
    layers: list[nn.Module] = []
    channels, height, width = shape
    while max(height, width) > 8 or not layers:
        wider = min(64, 16 * 2 ** (len(layers) // 2))
        layers += [nn.Conv2d(channels, wider, 5, 2, 2), nn.SiLU()]
        channels, height, width = wider, (height + 1) // 2, (width + 1) // 2
    flat = channels * height * width
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(flat, 128), nn.SiLU(), nn.Linear(128, classes)
    )


def _imitate(
    network: nn.Module, images: Tensor, labels: Tensor, steps: int, decay: bool = False
) -> None:
    optimizer = adam(network.parameters(), 3e-3 if decay else 1e-3, (0.9, 0.999))

    def step(batch: Tensor, progress: float) -> Tensor:
        with low_precision(images.device):
            loss = functional.cross_entropy(network(images[batch]), labels[batch])
        return descend(optimizer, loss, 1 - progress * decay)

    run = Run(seed=int(torch.randint(2**31, ())))
    sizes = {"examples": len(images), "batch_size": _BATCH_SIZE, "steps": steps}
    fit("substitute", step, network.train(), [optimizer], run=run, **sizes)
    network.eval()


def train_substitute(
    model: Model,
    seeds: Tensor,
    *,
    network: nn.Module | None = None,
    rounds: int = 6,
    epochs: int = 10,
    step_size: float = 0.1,
    batch_size: int = 256,
) -> nn.Module:
    """Train `network` on the model's labels for `seeds`, with Jacobian augmentation.

    Between rounds, each image gets a copy that is moved by `step_size` along the sign of the
    substitute's gradient for its label, and the model labels the copies.
    """
    with with_gradients():
        images, scores = seeds.detach().clone(), scores_of(model, seeds, batch_size)
        labels = scores.argmax(1)
        network = (network or small_network(seeds.shape[1:], scores.shape[1])).to(seeds)
        for index in range(rounds):
            _imitate(network, images, labels, steps_for(epochs, len(images), _BATCH_SIZE))
            if index + 1 == rounds or 2 * images.numel() > _MOST_QUERY_VALUES:
                break
            parts = zip(images.split(batch_size), labels.split(batch_size), strict=True)
            slopes = [climb(network, part, _score_of(own))[1] for part, own in parts]
            moved = (images + step_size * torch.cat(slopes).sign()).clamp(0, 1)
            images = torch.cat([images, moved])
            labels = torch.cat([labels, scores_of(model, moved, batch_size).argmax(1)])
    return network


def _score_of(labels: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda scores: scores.softmax(1).gather(1, labels[:, None])[:, 0]


def substitute(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    seeds: Tensor | None = None,
    network: nn.Module | None = None,
    retries: int = 0,
    steps: int = 100,
    queries: float = math.inf,
) -> Tensor:
    """Attack a substitute that `train_substitute` makes from `seeds`, which default to x.

    Each of `retries` asks the model where the failed candidates would have crossed its boundary,
    teaches the substitute the answers in `steps` steps, and attacks it again. In all it asks about
    `queries` images. An image that never breaks yields the candidate that came nearest.
    """
    x, y, threat = checked(x, y, threat)
    if not len(x):
        return x
    seeds = x if seeds is None else seeds.to(x)
    rounds = 1 if retries else int(max(1, min(6, math.log2(1 + queries / len(seeds)))))
    network = train_substitute(model, seeds, network=network, rounds=rounds)
    each_retry = (queries - 2**rounds * len(seeds)) / (retries + 1)
    lessons = int(max(1, min(_MOST_LESSONS, _MOST_QUERY_VALUES // (10 * x[0].numel()), each_retry)))
    found, left = x.clone(), torch.arange(len(x), device=x.device)
    images = seeds.clone()
    labels = scores_of(model, images, len(x)).argmax(1)
    least = x.new_full((len(x),), torch.inf)

    def fools(points: Tensor, rows: Tensor) -> Tensor:
        nonlocal images, labels
        answers = scores_of(model, points, max(len(x), 64)).argmax(1)
        most = min(12 * _MOST_LESSONS, _MOST_QUERY_VALUES // x[0].numel())
        images, labels = torch.cat([images, points])[-most:], torch.cat([labels, answers])[-most:]
        return ~is_right(answers, y[rows])

    def learn(points: Tensor, rows: Tensor, lengths: Tensor, steps: int) -> None:
        noise = torch.cat([unit(broad_noise(part)) for part in points.chunk(8)])
        fools((points + per_image(lengths, x) * noise).clamp(0, 1), rows)
        with with_gradients():
            _imitate(network, images.clone(), labels.clone(), steps, decay=True)

    def jittered(points: Tensor) -> Tensor:
        # Noise keeps the attack off those features that only the substitute has.
        return network(points + threat.random_point(points.detach()) - points.detach())

    if retries:
        first, second = seeds[torch.randint(len(seeds), (2, lessons))]
        shares, lengths = x.new_empty(2, lessons).uniform_()
        lengths *= 0.3 * (first - second).flatten(1).norm(dim=1)
        learn(
            first.lerp(second, per_image(shares, x)), left[:1].expand(lessons), lengths, 2 * steps
        )
    for retry in range(retries + 1):
        ahead = leads(scores_of(network, x[left]), y[left])
        # Each try costs a query, and five more if it fails.
        count = min(_MOST_TRIES, each_retry / 20) // len(left) if retries else 1
        count = int(max(1, min(count, 9, int(ahead[0].isfinite().sum()))))
        rows, aims = left.repeat_interleave(count), ahead.topk(count).indices.flatten()
        tries = margin_pgd(
            jittered,
            x[rows],
            y[rows],
            threat,
            targets=aims if count > 1 else None,
            start=x[rows],
            **_TRANSFER,
        )
        is_wrong = fools(tries, rows)
        is_last = retry == retries or each_retry < 6 * len(rows)
        ends, reach = tries.clone(), torch.where(is_wrong, 0, REACH + 1.0)
        if not is_last and len(failed := (~is_wrong).nonzero()[:, 0]):
            ends[failed], is_found = beyond(fools, x[rows[failed]], tries[failed], rows[failed])
            sizes = [(end - x[rows])[failed].flatten(1).norm(dim=1) for end in (ends, tries)]
            reach[failed] = (sizes[0] / sizes[1]).nan_to_num(1).where(is_found, REACH + 1.0)
        nearest, best = reach.view(-1, count).min(1)
        best += count * torch.arange(len(left), device=x.device)
        is_better = nearest < least[left]
        found[left[is_better]], least[left[is_better]] = tries[best[is_better]], nearest[is_better]
        is_open = least[rows] > 0
        if is_last or not len(left := left[nearest > 0]):
            break
        # Points about the model's boundary teach the most.
        count = int(max(1, min(lessons, each_retry - 6 * len(rows))))
        near = torch.multinomial(is_open * reach.clamp(min=1) ** -3, count, replacement=True)
        learn(ends[near], rows[near], 1.5 * (tries - x[rows])[near].flatten(1).norm(dim=1), steps)
    return found
