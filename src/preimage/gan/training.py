"""The stages that make a GAN classifier: WGAN-GP, an encoder for it, then refinement."""

from dataclasses import replace

from torch import Tensor, nn

from preimage.data.augmentation import BROAD, Augmentation
from preimage.gan.dense import Encoder
from preimage.gan.refinement import BATCH_SIZE, refine
from preimage.gan.settings import GanSettings
from preimage.gan.wgan import train_wgan
from preimage.inversion.objective import PRIOR_WEIGHT
from preimage.runtime.seeds import seeded
from preimage.runtime.training_loop import Run, steps_for


def train_gan(
    images: Tensor,
    labels: Tensor,
    classes: int,
    settings: GanSettings,
    run: Run,
    prior_weight: float = PRIOR_WEIGHT,
) -> tuple[nn.Module, Encoder]:
    """The trained generator and its encoder."""
    _, channels, height, width = images.shape
    shape = (channels, height, width)
    with seeded(run.seed, "weights"):
        generator = settings.generator(shape, classes).to(images.device)
        critic = settings.critic(shape, classes).to(images.device)
        encoder = settings.encoder(shape, classes).to(images.device)
    run = run.including(replace(settings, refine_epochs=0, contrast=0, warp=None))
    train_wgan(generator, critic, images, labels, settings, run)

    augmentation = Augmentation.suited_to(images, labels, settings.warp, BROAD)
    stages = [(None, settings.epochs / 20), (settings.contrast, settings.refine_epochs)]
    for contrast, epochs in stages:
        run = run.including(contrast, epochs, settings.warp)
        refine(
            generator,
            encoder,
            images,
            labels,
            classes=classes,
            augmentation=augmentation,
            contrast=contrast,
            prior_weight=prior_weight,
            steps=steps_for(epochs, len(images), BATCH_SIZE),
            run=run,
        )
    return generator, encoder
