"""The attack that Athalye, Carlini and Wagner chose for each defence, by hand."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from preimage import attacks
from preimage.attacks.batches import Attack
from preimage.attacks.losses import confident_margin, cross_entropy, margin
from preimage.targets.calls import Model
from preimage.threats import L2, Threat
from preimage.zoo.networks import Defended
from preimage.zoo.resize_pad import ResizePad
from preimage.zoo.thermometer import Thermometer

STEPS, DRAWS = 50, 10
_RANDOM = ("crop", "total-variation", "quilting", "sap", "resize-pad")


def chosen_attack(name: str, model: nn.Module, threat: Threat) -> tuple[str, Attack]:
    """The attack's name, and the attack."""
    if name == "distillation":
        # Carlini and Wagner's L2 attack has no L∞ form in Foolbox; this is their loss, by PGD.
        if isinstance(threat, L2):
            return "C&W", partial(attacks.carlini_wagner, model)
        return "C&W loss", partial(attacks.pgd, model, steps=2 * STEPS, loss=margin)
    if name == "class-vae":
        return "APGD", partial(attacks.apgd, model, loss=margin)
    if name == "lid":
        confident = partial(attacks.pgd, model, steps=STEPS, loss=confident_margin, confidence=None)
        return "high confidence", confident

    stages = {
        f"{path}.defence".lstrip("."): part.defence
        for path, part in model.named_modules()
        if isinstance(part, Defended)
    }
    surrogates: dict[str, Any] = {
        path: stage.ramp if isinstance(stage, Thermometer) else "identity"
        for path, stage in stages.items()
        if not isinstance(stage, ResizePad)
    }
    view: Model = attacks.bpda(model, surrogates) if surrogates else model
    is_random = any(part in _RANDOM for part in name.split("+"))
    remedies = ["BPDA"] * bool(surrogates) + ["EOT"] * is_random
    if is_random:
        # Thirty crops are already an average.
        view = attacks.eot(view, 1 if "crop" in name else DRAWS)
    descent = partial(
        attacks.pgd,
        view,
        steps=STEPS * (1 if remedies else 2),
        loss=margin if remedies else cross_entropy,
        confidence=10 if is_random else 0.01,
    )
    if name == "defense-gan":
        return "reparameterisation, BPDA", partial(_through_the_generator, model, descent)
    return ", ".join(remedies) or "PGD", descent


def _through_the_generator(
    model: Any, descent: Attack, x: Tensor, y: Tensor, threat: Threat
) -> Tensor:
    """Reparameterisation, and BPDA for the images that it leaves."""
    latents = model.invert(x).latents[:, 0]
    found = attacks.reparameterised(
        model.classifier, x, y, threat, decode=model.defence.decode, latents=latents
    )
    with torch.no_grad():
        left = model(found).argmax(1) == y
    found[left] = descent(x[left], y[left], threat)
    return found
