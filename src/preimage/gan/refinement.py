"""Training on the inversion objective: the encoder alone, or with the generator."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.data.augmentation import Augmentation
from preimage.gan.dense import Encoder
from preimage.inversion.objective import Generate, objective
from preimage.runtime.kernels import low_precision
from preimage.runtime.training_loop import Run, adam, descend, fit, one_cycle

BATCH_SIZE = 128
_CANDIDATES = 10
_RIVALS = 2
_RIVAL_SHARE = 0.05
_TEMPERATURE = 1.5


def _candidate_classes(labels: Tensor, classes: int) -> Tensor:
    """`[N, k]`: each image's own class first, then others at random."""
    order = torch.rand(len(labels), classes, device=labels.device).scatter_(1, labels[:, None], 2)
    return order.topk(min(classes, _CANDIDATES)).indices


def _with_noise(images: Tensor) -> Tensor:
    level = 0.4 * torch.rand(len(images), 1, 1, 1, device=images.device)
    return (images + level * torch.randn_like(images)).clamp(0, 1)


def refine(
    generator: nn.Module,
    encoder: Encoder,
    images: Tensor,
    labels: Tensor,
    *,
    classes: int,
    augmentation: Augmentation,
    contrast: float | None,
    prior_weight: float,
    steps: int,
    run: Run,
) -> None:
    """Train the encoder, and unless `contrast` is None the generator too.

    The encoder minimises every class's loss, as the solver will. Were the cross-entropy to reach
    it, it would learn to miss for wrong classes, and the solver would undo the gain.
    """
    both = nn.ModuleList([encoder, generator])
    optimizer = adam((encoder if contrast is None else both).parameters(), 2e-3)
    fixed = {name: weight.detach() for name, weight in generator.named_parameters()}

    def fixed_generator(latents: Tensor, labels: Tensor) -> Tensor:
        return torch.func.functional_call(generator, fixed, (latents, labels))

    def losses_of(generate: Generate, x: Tensor, latents: Tensor, labels: Tensor) -> Tensor:
        """The objective `[N, k]` at `latents [N, k, d]` and `labels [N, k]`."""
        with low_precision(x.device):
            generated = generate(latents.flatten(0, 1), labels.flatten())
        return objective(x[:, None], generated.unflatten(0, labels.shape), latents, prior_weight)

    def step(batch: Tensor, done: float) -> Tensor:
        # Noisy copies teach only the encoder: the generator never sees a perturbed image.
        clean = augmentation(images[batch], labels[batch])
        count, noisy = len(clean), len(clean) // 4
        x = torch.cat([clean, _with_noise(clean[count - noisy :])])
        own = torch.cat([labels[batch], labels[batch][count - noisy :]])
        candidates = _candidate_classes(own, classes)
        with low_precision(x.device):
            latents, spreads = encoder(x, candidates)
        losses = losses_of(fixed_generator, x, latents, candidates)
        loss = _RIVAL_SHARE * losses.sum(1).mean() + losses[count:, 0].sum() / count
        # A conditional VAE's loss: the objective under noise on z, less the noise's entropy.
        spreads = spreads[:count, :1]
        drawn = latents[:count, :1] + spreads * torch.randn_like(spreads)
        entropy = 2 * prior_weight * spreads.log().sum(-1)
        loss = loss + (losses_of(generator, clean, drawn, candidates[:count, :1]) - entropy).mean()
        if contrast and classes > 1:
            nearest = losses[:count].detach().index_fill(1, own.new_zeros(1), -torch.inf)
            chosen = nearest.topk(min(classes, 1 + _RIVALS), largest=False).indices
            index = torch.arange(count, device=x.device)[:, None], chosen
            close = losses_of(generator, clean, latents.detach()[index], candidates[index])
            mistake = -functional.log_softmax(-close / _TEMPERATURE, 1)[:, 0].mean()
            loss = loss + contrast * _TEMPERATURE * mistake
        return descend(optimizer, loss, one_cycle(done))

    sizes = {"examples": len(images), "batch_size": BATCH_SIZE, "steps": steps}
    fit("encoder" if contrast is None else "refine", step, both, [optimizer], **sizes, run=run)
