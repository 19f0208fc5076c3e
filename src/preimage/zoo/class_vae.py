"""A VAE for each class, judged by reconstruction, with an outlier test (Rezaeifar et al.)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.hardening.training import train_classifier
from preimage.runtime.kernels import Linear
from preimage.zoo.build_context import BuildContext

_FALSE_ALARMS = 0.01


class Vae(nn.Module):
    def __init__(self, pixels: int, width: int = 80, latents: int = 16) -> None:
        super().__init__()
        self.encoder = nn.Sequential(Linear(pixels, width), nn.ReLU(), Linear(width, 2 * latents))
        self.decoder = nn.Sequential(Linear(latents, width), nn.ReLU(), Linear(width, pixels))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The binary cross-entropy `[N]` of the reconstruction, and the KL divergence `[N]`."""
        mean, log_variance = self.encoder(pixels).to(pixels.dtype).chunk(2, 1)
        latents = (
            mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.training else mean
        )
        logits = self.decoder(latents).to(pixels.dtype)
        error = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="none")
        return error.sum(1), (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2


class ClassVaes(nn.Module):
    limits: Tensor

    def __init__(self, pixels: int, classes: int) -> None:
        super().__init__()
        self.vaes = nn.ModuleList(Vae(pixels) for _ in range(classes))
        self.register_buffer("limits", torch.zeros(classes))

    def judge(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's reconstruction error and KL divergence, both `[N, classes]`."""
        errors, divergences = zip(*(vae(x.flatten(1)) for vae in self.vaes), strict=True)
        return torch.stack(errors, 1), torch.stack(divergences, 1)

    def forward(self, x: Tensor) -> Tensor:
        return -self.judge(x)[0]

    def rejects(self, x: Tensor) -> Tensor:
        """Whether the winner's encoder puts the image further out than its training images."""
        errors, divergences = self.judge(x)
        winners = errors.argmin(1)
        return divergences.gather(1, winners[:, None])[:, 0] > self.limits[winners]


def build(context: BuildContext, classifier: nn.Module, epochs: float = 30) -> nn.Module:
    """The VAEs take the place of `classifier`."""

    def train(model: ClassVaes) -> None:
        for label, vae in enumerate(model.vaes):
            data = context.data.take(context.data.labels == label)

            def loss(x: Tensor, y: Tensor, _: float, vae: nn.Module = vae) -> Tensor:
                return torch.stack(vae(x.flatten(1))).sum(0).mean()

            train_classifier(
                f"class-vae {label}", vae, data, epochs, context.run, loss, rate=8e-3, warp=0.3
            )
            with torch.no_grad():
                model.limits[label] = vae.eval()(data.images.flatten(1))[1].quantile(
                    1 - _FALSE_ALARMS
                )

    return context.trained(
        f"class-vae-{epochs:g}",
        lambda: ClassVaes(math.prod(context.shape), len(context.classes)),
        train,
    )
