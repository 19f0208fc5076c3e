"""No defence: the classifier as it is."""

from torch import nn

from preimage.zoo.workshop import Workshop


def build(shop: Workshop, classifier: nn.Module) -> nn.Module:
    return classifier
