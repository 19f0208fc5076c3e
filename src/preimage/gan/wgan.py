"""Conditional WGAN-GP training (section III-C, equation 9)."""

import torch
from torch import Tensor, nn

from preimage.gan.settings import GanSettings
from preimage.runtime.kernels import low_precision
from preimage.runtime.training_loop import Run, adam, descend, fit, steps_for

PENALTY_WEIGHT = 10.0


def gradient_penalty(critic: nn.Module, real: Tensor, fake: Tensor, labels: Tensor) -> Tensor:
    """How far the critic's slope is from 1, between real and generated images."""
    share = torch.rand(len(real), 1, 1, 1, device=real.device)
    between = torch.lerp(real, fake, share).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between, labels).sum(), between, create_graph=True)
    # The paper's pixels span [-1, 1], where every slope is half of ours.
    return (slope.flatten(1).norm(dim=1) / 2 - 1).square().mean()


def train_wgan(
    generator: nn.Module,
    critic: nn.Module,
    images: Tensor,
    labels: Tensor,
    settings: GanSettings,
    run: Run,
) -> None:
    for_generator = adam(generator.parameters(), settings.rate, (0.5, 0.999))
    for_critic = adam(critic.parameters(), settings.rate, (0.5, 0.999))
    device = images.device

    def generate(classes: Tensor) -> Tensor:
        latents = torch.randn(len(classes), settings.latent_size, device=device)
        return generator(latents, classes).float()

    def step(batch: Tensor, done: float) -> Tensor:
        rate = min(1, 2 * (1 - done)) if settings.rate_decays else 1
        for part in batch.chunk(settings.critic_steps):
            real, classes = images[part], labels[part]
            with low_precision(device):
                with torch.no_grad():
                    fake = generate(classes)
                scores = critic(torch.cat([fake, real]), classes.repeat(2)).float().view(2, -1)
                penalty = gradient_penalty(critic, real, fake, classes)
            descend(for_critic, (scores[0] - scores[1]).mean() + PENALTY_WEIGHT * penalty, rate)
        with low_precision(device):
            loss = -critic(generate(classes), classes).float().mean()
        return descend(for_generator, loss, rate)

    batch_size = settings.batch_size * settings.critic_steps
    steps = steps_for(settings.epochs, len(images), batch_size)
    both, optimizers = nn.ModuleList([generator, critic]), [for_generator, for_critic]
    fit(
        "wgan",
        step,
        both,
        optimizers,
        examples=len(images),
        batch_size=batch_size,
        steps=steps,
        run=run,
    )
