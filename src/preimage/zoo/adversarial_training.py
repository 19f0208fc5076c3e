"""Adversarial training, on PGD examples (Madry et al., 2018) or FGSM ones (Goodfellow et al.)."""

import copy

from torch import Tensor, nn
from torch.nn import functional

from preimage.attacks.gradient import fgsm, pgd
from preimage.errors import require
from preimage.threats import Threat
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import train_classifier

# A short attack falls short of the worst case. A slightly larger threat makes up for that.
_OVERSHOOT = 1.1


def usual_epsilon(context: BuildContext) -> float:
    return 0.3 if context.shape[0] == 1 else 8 / 255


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


def build(
    context: BuildContext,
    classifier: nn.Module,
    attack: str = "pgd",
    epsilon: float | None = None,
    epochs: float | None = None,
) -> nn.Module:
    """`epsilon` is the L∞ radius: by default 0.3 for grey images, and 8/255 for colour."""
    require(attack in ("pgd", "fgsm"), f"unknown attack {attack!r}: use pgd or fgsm")
    threat = Threat.parse(f"linf:{usual_epsilon(context) if epsilon is None else epsilon}")
    length = epochs or (12 if attack == "pgd" else 3)

    def train(network: nn.Module) -> None:
        def loss(x: Tensor, y: Tensor, done: float) -> Tensor:
            if attack == "pgd":
                # At the full radius from the start, training can collapse to a constant.
                grown = threat.scaled(_OVERSHOOT * min(1, 0.3 + 3 * done))
                return functional.cross_entropy(network(examples(network, x, y, attack, grown)), y)
            attacked = examples(network, x, y, attack, threat)
            return sum(functional.cross_entropy(network(v), y) for v in (x, attacked)) / 2  # type: ignore[return-value]

        train_classifier(
            "adversarial-training", network, context.data, length, context.run, loss, warp=0
        )

    key = f"adversarial-training-{attack}-{threat.radius:.4g}-{length:g}"
    return context.trained(key, lambda: copy.deepcopy(classifier), train, classifier)
