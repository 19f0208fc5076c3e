"""The substitute attack (Papernot et al., 2017), which sees only the model's labels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.attacks.gradient import climb, pgd
from preimage.attacks.losses import margin
from preimage.runtime.kernels import low_precision
from preimage.runtime.training_loop import Run, adam, descend, fit, steps_for
from preimage.targets.calls import Model, checked, scores_of, with_gradients
from preimage.targets.criterion import is_right
from preimage.threats import Threat

_BATCH_SIZE = 128
_MOST_QUERY_VALUES = 40_000_000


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


def _imitate(network: nn.Module, images: Tensor, labels: Tensor, steps: int) -> None:
    optimizer = adam(network.parameters(), 1e-3, (0.9, 0.999))

    def step(batch: Tensor, _: float) -> Tensor:
        with low_precision(images.device):
            loss = functional.cross_entropy(network(images[batch]), labels[batch])
        return descend(optimizer, loss)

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
    queries: float = math.inf,
) -> Tensor:
    """Attack a substitute that `train_substitute` makes from `seeds`, which default to x.

    Each of `retries` asks the model about the failed candidates and their surroundings, teaches
    the substitute the answers, and attacks it again. In all it asks about `queries` images.
    """
    x, y, threat = checked(x, y, threat)
    if not len(x):
        return x
    seeds = x if seeds is None else seeds.to(x)
    rounds = int(max(1, min(4 if retries else 6, math.log2(1 + queries / 4 / len(seeds)))))
    network = train_substitute(model, seeds, network=network, rounds=rounds)
    each_retry = (queries - 2**rounds * len(seeds)) / max(retries, 1) - len(x)
    found, left = x.clone(), torch.arange(len(x), device=x.device)
    images = seeds.clone()
    labels = scores_of(model, images, len(x)).argmax(1)
    for retry in range(retries + 1):
        found[left] = pgd(
            network, x[left], y[left], threat, steps=20, loss=margin, decay=True, confidence=None
        )
        left = left[is_right(scores_of(model, found[left]).argmax(1), y[left])]
        if not len(left) or retry == retries or each_retry < 1:
            break
        count = max(len(left), min(2000, _MOST_QUERY_VALUES // (10 * x[0].numel())))
        count = int(min(count, each_retry))
        near = left[torch.arange(count) % len(left)]
        # Points near the model's boundary teach the most, so the queries reach out to find it.
        reach = 3 * torch.rand(count, 1, 1, 1, device=x.device)
        others = seeds[torch.randint(len(seeds), (count,))]
        asked = x[near] + reach * (found[near] - x[near])
        asked = threat.random_edge(asked.lerp(others, 0.6 * torch.rand_like(reach)).clamp(0, 1))
        images = torch.cat([images, asked])[-10 * count :]
        labels = torch.cat([labels, scores_of(model, asked, max(len(x), 64)).argmax(1)])[
            -10 * count :
        ]
        with with_gradients():
            _imitate(network, images.clone(), labels.clone(), steps=100)
    return found
