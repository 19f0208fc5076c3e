"""Defense-GAN (Samangouei et al., 2018): classify the closest image of an unconditional GAN."""

import torch
from torch import Tensor, nn

from preimage.errors import require
from preimage.gan.settings import GanSettings
from preimage.gan.training import train_gan
from preimage.inversion.classifier import Inversion
from preimage.inversion.objective import Problem
from preimage.inversion.paper import best_start
from preimage.runtime.kernels import InPrecision, fast_dtype
from preimage.runtime.seeds import generator_for
from preimage.zoo.build_context import BuildContext
from preimage.zoo.networks import Defended

SETTINGS = GanSettings(latent_size=128, width=256, epochs=20, refine_epochs=14, warp=0.5)
MOMENTUM = 0.7
# The projection ignores log P, so refinement may lean on it less, and reconstruct more.
_PRIOR_WEIGHT = 0.15
_ELEMENTS_AT_ONCE = 400_000


class Projection(nn.Module):
    """Minimises ‖x − G(z)‖² by gradient descent with momentum, and returns the best G(z)."""

    rate = 0.01

    def __init__(self, generator: nn.Module, steps: int, starts: int) -> None:
        super().__init__()
        require(steps >= 0 and starts >= 1, "steps must be 0 or more, starts 1 or more")
        self.generator, self.steps, self.starts = generator, steps, starts

    def first_latents(self, x: Tensor) -> Tensor:
        """`[N, starts, d]`. They are the same at every call, so that the defence is not random."""
        starts = torch.randn(
            self.starts, SETTINGS.latent_size, generator=generator_for("defense-gan")
        )
        return starts.to(x).repeat(len(x), 1, 1)

    def decode(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        images: Tensor = self.generator(latents, latents.new_zeros(len(latents), dtype=torch.long))
        return images

    @torch.no_grad()
    def invert(self, x: Tensor) -> Inversion:
        dtype = fast_dtype(x.device) if x.dtype == torch.float32 else x.dtype
        problem = Problem(InPrecision(self.generator, dtype), weight=0)
        size = max(1, _ELEMENTS_AT_ONCE // (self.starts * x.shape[1:].numel()))
        latents = torch.cat([self._descend(problem, part) for part in x.detach().split(size)])
        images = self.decode(latents[:, 0])[:, None]
        return Inversion((images - x[:, None]).square().flatten(2).sum(2), latents, images)

    def _descend(self, problem: Problem, x: Tensor) -> Tensor:
        starts = self.first_latents(x)
        latents, targets = starts.flatten(0, 1).clone(), x.repeat_interleave(starts.shape[1], 0)
        labels, velocity = x.new_zeros(len(targets), dtype=torch.long), torch.zeros_like(latents)
        for step in range(self.steps):
            _, gradients = problem.losses_and_gradients(targets, latents, labels)
            velocity = gradients.add_(velocity, alpha=MOMENTUM)
            latents.sub_(velocity, alpha=self.rate * (1 if step < 0.8 * self.steps else 0.1))
        losses = problem.losses(targets, latents, labels).view(len(x), 1, starts.shape[1])
        return best_start(losses, latents.view_as(starts)[:, None])

    def forward(self, x: Tensor) -> Tensor:
        return self.invert(x).images[:, 0]


class Purified(Defended):
    """Offers the projection's generator to the attacks that can use one."""

    defence: Projection

    def invert(self, x: Tensor) -> Inversion:
        return self.defence.invert(x)

    def decode(self, latents: Tensor, labels: Tensor) -> Tensor:
        return self.defence.decode(latents)


def trained_networks(context: BuildContext) -> nn.ModuleList:
    """The generator, and an encoder for it.

    A WGAN-GP small enough for a CPU reconstructs too poorly to be a fair opponent, so it gets the
    same refinement as the bundled GAN models, without their classes.
    """

    def make() -> nn.ModuleList:
        return nn.ModuleList(
            [SETTINGS.generator(context.shape, 1), SETTINGS.encoder(context.shape, 1)]
        )

    def train(networks: nn.ModuleList) -> None:
        one_class = torch.zeros_like(context.data.labels)
        networks[0], networks[1] = train_gan(
            context.data.images, one_class, 1, SETTINGS, context.run, _PRIOR_WEIGHT
        )

    return context.trained("defense-gan", make, train)


def build(
    context: BuildContext, classifier: nn.Module, steps: int = 200, starts: int = 10
) -> nn.Module:
    return Purified(Projection(trained_networks(context)[0], steps, starts), classifier)
