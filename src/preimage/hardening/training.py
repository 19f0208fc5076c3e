"""Training a network on clean or adversarial images, as `harden` and the zoo both do."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.attacks.gradient import fgsm, pgd
from preimage.data.augmentation import BROAD, Augmentation
from preimage.data.dataset import Data
from preimage.runtime.kernels import low_precision
from preimage.runtime.training_loop import Run, descend, fit, one_cycle, steps_for
from preimage.threats import Threat

BatchLoss = Callable[[Tensor, Tensor, float], Tensor]
"""Takes images, labels, and the fraction of training done."""

_LEAST_STEPS_AN_EPOCH = 10


def examples(
    network: nn.Module, x: Tensor, y: Tensor, attack: str, threat: Threat, steps: int = 10
) -> Tensor:
    """Adversarial examples for training, made with the network's statistics held still."""
    was_training = network.training
    network.eval()
    if attack == "fgsm":
        found = fgsm(network, x, y, threat)
    else:
        found = pgd(network, x, y, threat, steps=steps, decay=True, momentum=0.5, confidence=None)
    network.train(was_training)
    return found


def pgd_loss(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    done: float,
    threat: Threat,
    steps: int = 10,
    overshoot: float = 1.1,
) -> Tensor:
    """The loss of Madry et al. (2018), when the fraction `done` of training is done.

    A short attack falls short of the worst case. A threat larger by `overshoot` makes up for that.
    """
    # At the full radius from the start, training can collapse to a constant.
    grown = threat.scaled(overshoot * min(1, 0.3 + 3 * done))
    return functional.cross_entropy(network(examples(network, x, y, "pgd", grown, steps)), y)


def train_classifier(
    stage: str,
    network: nn.Module,
    data: Data,
    epochs: float,
    run: Run,
    loss: BatchLoss | None = None,
    *,
    rate: float = 4e-3,
    warp: float | None = 1.0,
    batch_size: int = 128,
    autocast: bool = True,
    review: Callable[[float], float] = lambda done: 1.0,
) -> None:
    """Minimise `loss`, by default the cross-entropy, on warped batches.

    `review` is called before each step with the fraction done, and returns a factor on the rate.
    """
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.99), weight_decay=0.03, fused=True)
    augmentation = Augmentation.suited_to(data.images, data.labels, warp, BROAD)
    device = weights[0].device

    def step(batch: Tensor, done: float) -> Tensor:
        factor = review(done) * one_cycle(done, warm_up=0.15)
        y = data.labels[batch]
        x, y = augmentation(data.images[batch], y).to(device), y.to(device)
        with low_precision(device) if autocast else nullcontext():
            value = loss(x, y, done) if loss else functional.cross_entropy(network(x), y)
        return descend(optimizer, value, factor)

    fit(
        stage,
        step,
        network,
        [optimizer],
        examples=len(data),
        batch_size=batch_size,
        steps=steps_for(epochs, max(len(data), _LEAST_STEPS_AN_EPOCH * batch_size), batch_size),
        run=run,
    )
