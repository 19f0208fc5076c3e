"""Defensive distillation (Papernot et al., 2016): taught at a high temperature, used at 1."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.errors import require
from preimage.hardening.training import train_classifier
from preimage.zoo.build_context import BuildContext


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The cross-entropy between the two sets of scores, both softened by `temperature`."""
    return functional.cross_entropy(student / temperature, (teacher / temperature).softmax(1))


def build(
    context: BuildContext, classifier: nn.Module, temperature: float = 100, epochs: float = 2
) -> nn.Module:
    require(temperature > 0, "the temperature must be above 0")

    def train(student: nn.Module) -> None:
        teacher = copy.deepcopy(student)

        def hard(x: Tensor, y: Tensor, _: float) -> Tensor:
            return functional.cross_entropy(teacher(x).float() / temperature, y)

        def soft(x: Tensor, y: Tensor, _: float) -> Tensor:
            with torch.no_grad():
                taught = teacher(x).float()
            return distillation_loss(student(x).float(), taught, temperature)

        train_classifier("teacher", teacher, context.data, epochs, context.run, hard, rate=1e-2)
        teacher.eval()
        train_classifier("student", student, context.data, epochs, context.run, soft, rate=1e-2)

    key = f"distillation-{temperature:g}-{epochs:g}"
    return context.trained(key, lambda: copy.deepcopy(classifier), train, classifier)
