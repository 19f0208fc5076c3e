"""AE-GAN (after Huang et al.): Defense-GAN, with an encoder's guess in place of random starts."""

import torch
from torch import Tensor, nn

from preimage.inversion.objective import objective
from preimage.zoo.defense_gan import SETTINGS, Projection, Purified, trained_generator
from preimage.zoo.networks import train_classifier
from preimage.zoo.workshop import Workshop

# Keeps the guesses where the generator was trained.
_PRIOR_WEIGHT = 0.01


class EncodedProjection(Projection):
    def __init__(self, generator: nn.Module, encoder: nn.Module, steps: int) -> None:
        super().__init__(generator, steps, starts=1)
        self.encoder = encoder

    def first_latents(self, x: Tensor) -> Tensor:
        latents: Tensor = self.encoder(x, x.new_zeros(len(x), 1, dtype=torch.long))[0]
        return latents


def build(shop: Workshop, classifier: nn.Module, steps: int = 20) -> nn.Module:
    generator = trained_generator(shop)

    def train(encoder: nn.Module) -> None:
        projection = EncodedProjection(generator, encoder, steps)

        def loss(x: Tensor, y: Tensor, _: float) -> Tensor:
            latents = projection.first_latents(x)[:, 0]
            return torch.mean(objective(x, projection.decode(latents), latents, _PRIOR_WEIGHT))

        train_classifier("ae-gan", encoder, shop.data, 8, shop.run, loss, rate=3e-3, warp=0)

    encoder = shop.trained("ae-gan", lambda: SETTINGS.encoder(shop.shape, 1), train, generator)
    return Purified(EncodedProjection(generator, encoder, steps), classifier)
