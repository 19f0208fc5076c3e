"""What people would use in place of preimage."""

import copy

import torch
from pyautoattack import AutoAttack
from torch import nn

import preimage


def madry(shape: tuple[int, ...] = (1, 28, 28), classes: int = 10) -> nn.Module:
    """Madry's MNIST network, for images of any `shape`."""
    channels, height, width = shape
    first = [nn.Conv2d(channels, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    dense = [nn.Linear(64 * (height // 4) * (width // 4), 1024), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), *dense, nn.Linear(1024, classes))


def three_epochs(data: preimage.Data) -> None:
    network = madry(data.images.shape[1:], len(data.classes))
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(3):
        for batch in torch.randperm(len(data)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(data.images[batch]), data.labels[batch]).backward()
            optimizer.step()


def adversarial_epoch(network: nn.Module, data: preimage.Data, radius: float) -> None:
    import foolbox

    network, attack = copy.deepcopy(network), foolbox.attacks.LinfPGD(rel_stepsize=0.3, steps=8)
    optimizer = torch.optim.Adam(network.requires_grad_().parameters())
    model = foolbox.PyTorchModel(network.eval(), (0, 1))
    for batch in torch.randperm(len(data)).split(64):
        found = attack.run(model, data.images[batch], data.labels[batch], epsilon=radius)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(found), data.labels[batch]).backward()
        optimizer.step()


def autoattack(model: nn.Module, x: torch.Tensor, y: torch.Tensor, threat: str) -> torch.Tensor:
    within = preimage.Threat.parse(threat)
    attack = AutoAttack(model, eps=within.radius, norm=within.library_name, seed=0)
    return attack.run_standard_evaluation(x, y)[0]
