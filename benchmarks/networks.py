"""Eight small robust networks to audit: four that the audit was tuned on, and four held out.

python benchmarks/networks.py CIFAR10_FOLDER     # trains those that the cache folder lacks
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

import preimage
from preimage import Threat, attacks

CACHE = Path(os.environ.get("PREIMAGE_CACHE") or platformdirs.user_cache_path("preimage"))


def ascend(loss: Callable[[Tensor], Tensor], x: Tensor, threat: Threat, steps: int) -> Tensor:
    point = threat.random_point(x)
    for _ in range(steps):
        (slope,) = torch.autograd.grad(loss(point.requires_grad_()), point)
        length = threat.radius * (1.25 if steps == 1 else 2.2 / steps)
        point = threat.project(point.detach() + length * threat.steepest(slope), x)
    return point


def fgsm(network: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """One step from a random start (Wong et al., 2020)."""
    found = ascend(lambda point: functional.cross_entropy(network(point), y), x, threat, 1)
    return functional.cross_entropy(network(found), y)


def pgd(network: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    steps = 8 if x.shape[1] == 1 else 4
    found = attacks.pgd(network, x, y, threat, steps=steps, decay=True, confidence=None)
    return functional.cross_entropy(network(found), y)


def trades(network: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Zhang et al. (2019)."""
    clean = network(x).float().log_softmax(1)

    def divergence(point: Tensor, to: Tensor) -> Tensor:
        scores = network(point).float().log_softmax(1)
        return functional.kl_div(scores, to, reduction="batchmean", log_target=True)

    found = ascend(lambda point: divergence(point, clean.detach()), x, threat, 4)
    return functional.nll_loss(clean, y) + 4 * divergence(found, clean)


def interval(network: nn.Sequential, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Interval bound propagation (Gowal et al., 2018)."""
    low, high = (x - threat.radius).clamp(min=0), (x + threat.radius).clamp(max=1)
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            centre, widths = layer((low + high) / 2), (high - low) / 2
            if isinstance(layer, nn.Conv2d):
                weight = layer.weight.abs()
                widths = functional.conv2d(widths, weight, None, layer.stride, layer.padding)
            else:
                widths = functional.linear(widths, layer.weight.abs())
            low, high = centre - widths, centre + widths
        else:
            low, high = layer(low), layer(high)
    worst = functional.cross_entropy(low.where(functional.one_hot(y, 10).bool(), high), y)
    # While the bounds are still loose, their full loss would switch every unit off.
    return worst / worst.detach().div(2).clamp(min=1) + functional.cross_entropy(network(x), y)


@dataclass(frozen=True)
class Network:
    data: str
    threat: str
    loss: Callable[..., Tensor]
    epochs: int
    is_held_out: bool

    @property
    def name(self) -> str:
        return f"{self.data}-{self.loss.__name__}-{self.threat.partition(':')[0]}"

    def read(self, split: str, cifar: str, limit: int | None = None) -> preimage.Data:
        return preimage.read("mnist" if self.data == "mnist" else cifar, split, limit=limit)

    def load(self, cifar: str) -> nn.Module:
        torch.manual_seed(0)
        network, path = self._layers(), CACHE / "benchmarks" / f"{self.name}.safetensors"
        if not path.exists():
            self._train(network, self.read("train", cifar))
            path.parent.mkdir(parents=True, exist_ok=True)
            weights = {name: w.contiguous() for name, w in network.state_dict().items()}
            safetensors.torch.save_file(weights, path)
        network.load_state_dict(safetensors.torch.load_file(path))
        return network.eval().requires_grad_(False)

    def _layers(self) -> nn.Module:
        if self.data == "mnist":
            layers = [nn.Conv2d(1, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()]
            flat = 64 * 7 * 7
        else:
            layers = [nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(), nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU()]
            flat = 64 * 8 * 8
        layers += [nn.Flatten(), nn.Linear(flat, 128), nn.ReLU(), nn.Linear(128, 10)]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def _train(self, network: nn.Module, data: preimage.Data) -> None:
        steps = self.epochs * len(data) // 128
        optimizer = torch.optim.Adam(network.parameters(), fused=True)
        peak = 7e-4 if self.loss is interval else 2e-3
        rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, steps, pct_start=0.1)
        power = 3 if self.loss is interval else 1
        for step in range(steps):
            batch = torch.randint(len(data), (128,))
            # At the full radius from the start, training can collapse to a constant.
            threat = Threat.parse(self.threat).scaled(min(1, 0.01 + 2.5 * step / steps) ** power)
            with torch.autocast("cpu", enabled=self.loss is not interval):
                loss = self.loss(network, data.images[batch], data.labels[batch], threat)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rate.step()


NETWORKS = [
    Network("mnist", "linf:0.2", fgsm, 3, is_held_out=False),
    Network("cifar10", "linf:8/255", pgd, 5, is_held_out=False),
    Network("mnist", "l2:2", trades, 3, is_held_out=False),
    Network("cifar10", "linf:2/255", interval, 5, is_held_out=False),
    Network("mnist", "linf:0.3", pgd, 5, is_held_out=True),
    Network("mnist", "linf:0.3", interval, 8, is_held_out=True),
    Network("cifar10", "l2:0.5", trades, 4, is_held_out=True),
    Network("cifar10", "linf:4/255", fgsm, 7, is_held_out=True),
]

if __name__ == "__main__":
    for entry in NETWORKS:
        model, test = entry.load(sys.argv[1]), entry.read("test", sys.argv[1], 1000)
        accuracy = (model(test.images).argmax(1) == test.labels).float().mean()
        print(f"{entry.name}: {accuracy:.1%} of 1,000 clean test images", flush=True)
