"""Cascade adversarial training (Na et al., 2018).

The network learns from its own one-step examples and from iterative examples of an earlier, already
defended network. A penalty draws each example's embedding, its scores, and the clean image's
together.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.hardening.training import examples, train_classifier
from preimage.threats import Threat
from preimage.zoo import adversarial_training
from preimage.zoo.adversarial_training import usual_epsilon
from preimage.zoo.build_context import BuildContext

EMBEDDING_WEIGHT = 0.005


def cascade_loss(
    network: nn.Module, earlier: nn.Module, x: Tensor, y: Tensor, threat: Threat
) -> Tensor:
    half = len(x) // 2
    own = examples(network, x[:half], y[:half], "fgsm", threat)
    inherited = examples(earlier, x[half:], y[half:], "pgd", threat, steps=5)
    clean, attacked = network(torch.cat([x, own, inherited])).float().chunk(2)
    distance = (attacked - clean).square().sum(1).mean()
    mistakes = functional.cross_entropy(torch.cat([clean, attacked]), y.repeat(2))
    loss: Tensor = mistakes + EMBEDDING_WEIGHT * distance
    return loss


def build(
    context: BuildContext, classifier: nn.Module, epsilon: float | None = None, epochs: float = 2
) -> nn.Module:
    threat = Threat.parse(f"linf:{usual_epsilon(context) if epsilon is None else epsilon}")

    def train(network: nn.Module) -> None:
        earlier = adversarial_training.build(context, classifier, "fgsm", threat.radius)
        network.load_state_dict(earlier.state_dict())

        def loss(x: Tensor, y: Tensor, _: float) -> Tensor:
            return cascade_loss(network, earlier, x, y, threat)

        train_classifier(
            "cascade", network, context.data, epochs, context.run, loss, rate=1e-3, warp=0
        )

    key = f"cascade-{threat.radius:.4g}-{epochs:g}"
    return context.trained(key, lambda: copy.deepcopy(classifier), train, classifier)
