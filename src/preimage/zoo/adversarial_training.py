"""Adversarial training, on PGD examples (Madry et al., 2018) or FGSM ones (Goodfellow et al.)."""

import copy

from torch import Tensor, nn
from torch.nn import functional

from preimage.errors import require
from preimage.hardening.training import examples, pgd_loss, train_classifier
from preimage.threats import Threat
from preimage.zoo.build_context import BuildContext


def usual_epsilon(context: BuildContext) -> float:
    return 0.3 if context.shape[0] == 1 else 8 / 255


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
                return pgd_loss(network, x, y, done, threat)
            attacked = examples(network, x, y, attack, threat)
            return sum(functional.cross_entropy(network(v), y) for v in (x, attacked)) / 2  # type: ignore[return-value]

        train_classifier(
            "adversarial-training", network, context.data, length, context.run, loss, warp=0
        )

    key = f"adversarial-training-{attack}-{threat.radius:.4g}-{length:g}"
    return context.trained(key, lambda: copy.deepcopy(classifier), train, classifier)
