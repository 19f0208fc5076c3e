"""The local intrinsic dimensionality detector (Ma et al., 2018)."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.attacks.gradient import pgd
from preimage.runtime.training_loop import adam, descend, fit, one_cycle
from preimage.threats import Linf
from preimage.zoo.adversarial_training import usual_epsilon
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import activations

_REFERENCES, _NEIGHBOURS, _EXAMPLES = 100, 20, 1500
_FALSE_ALARMS = 0.03


def intrinsic_dimension(points: Tensor, references: Tensor, neighbours: int) -> Tensor:
    """The maximum-likelihood estimate `[N]`, from the distances to the nearest references."""
    nearest = torch.cdist(points, references).topk(neighbours, largest=False).values + 1e-6
    return -1 / ((nearest / nearest[:, -1:]).log().mean(1) - 1e-6)


class _Evidence(nn.Module):
    """What the detector learns: its reference batch, and a logistic regression."""

    references: Tensor

    def __init__(self, shape: tuple[int, int, int], layers: int) -> None:
        super().__init__()
        self.register_buffer("references", torch.zeros(_REFERENCES, *shape))
        self.regression = nn.Linear(layers, 1)


class LidDetector(nn.Module):
    evidence: _Evidence

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier, self.layers = classifier, activations(classifier)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.classifier(x)
        return scores

    def dimensions(self, x: Tensor, references: Tensor) -> Tensor:
        """`[N, layers + 1]`: the logarithm of the estimate at each layer, and at the scores."""
        outputs: dict[nn.Module, Tensor] = {}
        with ExitStack() as hooks:
            for path in self.layers:
                layer = self.classifier.get_submodule(path)
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, _, out: outputs.update({m: out}))
                )
            outputs[self] = self.classifier(torch.cat([references, x]))
        count = len(references)
        # A defence inside may run several copies of each image.
        flat = [values.reshape(count + len(x), -1) for values in outputs.values()]
        estimates = [intrinsic_dimension(f[count:], f[:count], _NEIGHBOURS) for f in flat]
        return torch.stack(estimates, 1).log()

    def rejects(self, x: Tensor) -> Tensor:
        suspicion: Tensor = self.evidence.regression(self.dimensions(x, self.evidence.references))
        return suspicion[:, 0] > 0


def build(context: BuildContext, classifier: nn.Module) -> nn.Module:
    detector = LidDetector(classifier)

    def train(evidence: _Evidence) -> None:
        data, threat = context.data, Linf(usual_epsilon(context))
        order = torch.randperm(len(data))
        evidence.references.copy_(data.images[order[torch.arange(_REFERENCES) % len(data)]])
        x, y = (part[order[-_EXAMPLES:]] for part in (data.images, data.labels))
        # Noisy images count as harmless, so that the detector learns more than noise.
        groups = [
            x,
            threat.scaled(0.3).random_edge(x),
            pgd(classifier, x, y, threat, steps=20, start=x),
        ]
        with torch.no_grad():
            rows = torch.cat(
                [detector.dimensions(p, evidence.references) for g in groups for p in g.split(250)]
            )
        is_attack = (torch.arange(len(rows)) >= 2 * len(x)).float()
        centre, layer = rows.mean(0), evidence.regression
        optimizer = adam(layer.parameters(), 0.3)

        def step(batch: Tensor, done: float) -> Tensor:
            logits = layer(rows[batch] - centre)[:, 0]
            return descend(
                optimizer,
                functional.binary_cross_entropy_with_logits(logits, is_attack[batch]),
                one_cycle(done),
            )

        fit(
            "lid",
            step,
            layer,
            [optimizer],
            examples=len(rows),
            batch_size=len(rows),
            steps=400,
            run=context.run,
        )
        with torch.no_grad():
            layer.bias.sub_(layer(rows[: len(x)]).quantile(1 - _FALSE_ALARMS))

    detector.evidence = context.trained(
        "lid", lambda: _Evidence(context.shape, len(detector.layers) + 1), train, classifier
    )
    return detector
