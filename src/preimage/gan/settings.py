"""The size of a GAN and the length of its training."""

from dataclasses import dataclass

from torch import nn

from preimage.errors import require
from preimage.gan.convolutional import PaperCritic, PaperGenerator
from preimage.gan.dense import DenseCritic, DenseGenerator, Encoder, Shape


@dataclass(frozen=True)
class GanSettings:
    architecture: str = "dense"
    latent_size: int = 16
    width: int = 512
    """Of the dense networks, and of the encoder."""
    epochs: float = 60
    """Passes of the WGAN-GP's critic over the data."""
    batch_size: int = 128
    critic_steps: int = 3
    rate: float = 6e-4
    rate_decays: bool = True
    refine_epochs: float = 30
    """0 keeps the WGAN-GP as it is."""
    contrast: float = 3.0
    """In refinement, the weight of the cross-entropy on the class losses."""
    warp: float | None = None

    def __post_init__(self) -> None:
        require(self.architecture in ("dense", "paper"), "architecture must be dense or paper")
        for name in ("latent_size", "epochs", "batch_size", "critic_steps", "rate"):
            require(getattr(self, name) > 0, f"{name} must be above 0")
        for name in ("refine_epochs", "contrast", "warp"):
            require((getattr(self, name) or 0) >= 0, f"{name} must be 0 or more")
        require(self.width >= 2, "width must be 2 or more")

    def generator(self, shape: Shape, classes: int) -> nn.Module:
        if self.architecture == "paper":
            return PaperGenerator(shape, classes, self.latent_size)
        return DenseGenerator(shape, classes, self.latent_size, self.width)

    def critic(self, shape: Shape, classes: int) -> nn.Module:
        if self.architecture == "paper":
            return PaperCritic(shape, classes)
        return DenseCritic(shape, classes, self.width)

    def encoder(self, shape: Shape, classes: int) -> Encoder:
        return Encoder(shape, classes, self.latent_size, self.width)


PRESETS = {
    "default": GanSettings(),
    "paper": GanSettings(
        architecture="paper",
        latent_size=100,
        epochs=50,
        batch_size=64,
        critic_steps=5,
        rate=1e-4,
        rate_decays=False,
        refine_epochs=0,
    ),
}
