"""AE-GAN (after Huang et al.): Defense-GAN, with an encoder's guess in place of random starts."""

from torch import Tensor, nn

from preimage.zoo.build_context import BuildContext
from preimage.zoo.defense_gan import Projection, Purified, trained_networks


class EncodedProjection(Projection):
    def __init__(self, generator: nn.Module, encoder: nn.Module, steps: int) -> None:
        super().__init__(generator, steps, starts=1)
        self.encoder = encoder

    def first_latents(self, x: Tensor) -> Tensor:
        latents: Tensor = self.encoder(x, x.new_zeros(len(x), 1).long())[0]
        return latents


def build(context: BuildContext, classifier: nn.Module, steps: int = 20) -> nn.Module:
    generator, encoder = trained_networks(context)
    return Purified(EncodedProjection(generator, encoder, steps), classifier)
