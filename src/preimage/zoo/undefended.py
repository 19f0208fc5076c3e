"""No defence: the classifier as it is."""

from torch import nn

from preimage.zoo.build_context import BuildContext


def build(context: BuildContext, classifier: nn.Module) -> nn.Module:
    return classifier
