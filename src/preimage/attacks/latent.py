"""Attacks through the generator of a model that inverts one."""

from collections.abc import Callable

import torch
from torch import Tensor

from preimage.attacks.best import Best
from preimage.attacks.gradient import climb
from preimage.attacks.losses import Loss, leads, margin
from preimage.errors import Error
from preimage.protocols import Generates, Inverts
from preimage.targets.calls import Model, attackable, checked, scores_of, with_gradients
from preimage.threats import Threat
from preimage.threats.l2 import unit

_PURIFIER_STEPS = 6


def _of_class(found: Tensor, classes: Tensor) -> Tensor:
    """From `[N, k, ...]`, each image's entry for its class; the only entry where k is 1."""
    return found[torch.arange(len(found)), classes.clamp(max=found.shape[1] - 1)]


def latent_descent(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    rivals: int = 3,
    rounds: int = 4,
    inverter: Inverts | None = None,
) -> Tensor:
    """Move towards a rival class's closest image, and invert again (after Schott et al., 2019).

    `inverter` is the model itself, unless the model has been wrapped in a remedy.
    """
    x, y, threat = checked(x, y, threat)
    source = inverter or model
    if not isinstance(source, Inverts):
        raise Error("latent descent needs a model with an invert method")
    best, scores = Best(x, y), scores_of(model, x)
    own = y.where(y >= 0, scores.argmax(1))
    for targets in leads(scores, y).topk(min(rivals, scores.shape[1] - 1)).indices.T:
        point = x
        for _ in range(rounds):
            images = source.invert(point).images
            line = _of_class(images, targets) - x
            # The second line also leads away from the true class's image.
            for direction in (line, line + x - _of_class(images, own)):
                step = threat.radius * threat.steepest(direction, x)
                point = threat.project(x + step, x)
                best.offer(point, scores_of(model, point))
    return best.points


def joint(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 40,
    targets: Tensor | None = None,
    generator: Generates | None = None,
) -> Tensor:
    """Optimise the image and a latent together (after Jalal et al., 2019).

    The latent follows the image, and the image is drawn to what the latent generates while it
    climbs the margin. The model's own inversion then has a good match to find. A purifier, with one
    generator for all classes, discards any change off that generator's surface, so there the image
    moves along the surface instead.
    """
    x, y, threat = checked(x, y, threat)
    source = generator or model
    if not isinstance(source, Generates):
        raise Error("the joint attack needs a model with invert and decode methods")
    aims = leads(scores_of(model, x), y).argmax(1) if targets is None else targets
    best, point = Best(x, y), x
    with with_gradients():
        aims = aims.clone()
        found = source.invert(x).latents
        latents, velocity = _of_class(found, aims).clone().requires_grad_(), torch.zeros_like(x)
        is_purifier = found.shape[1] == 1
        optimizer = torch.optim.Adam([latents], 0.1)
        for index in range(steps):
            for _ in range(_PURIFIER_STEPS if is_purifier else 1):
                generated = source.decode(latents, aims)
                (latents.grad,) = torch.autograd.grad((generated - point).square().sum(), latents)
                optimizer.step()
            scores, gradient = climb(model, point, lambda s: margin(s, y, aims))
            best.offer(point, scores)
            left = 1 - index / steps
            if is_purifier:
                tangent = _along_surface(lambda z: source.decode(z, aims), latents, gradient)
                pull = velocity = 0.6 * velocity + unit(tangent)
            else:
                pull = unit(gradient) + left * unit(generated.detach() - point)
            length = threat.radius * (0.5 * left + 0.02)
            point = threat.project(point + length * threat.steepest(pull, point), x)
    best.offer(point, scores_of(model, point))
    return best.points


def _along_surface(
    decode: Callable[[Tensor], Tensor], latents: Tensor, direction: Tensor
) -> Tensor:
    """The part of `direction` that a change of `latents` can make, by conjugate gradients."""
    generated = decode(latents)
    rest, search, previous = unit(direction), torch.zeros_like(latents), None
    for _ in range(_PURIFIER_STEPS):
        (slope,) = torch.autograd.grad(generated, latents, rest, retain_graph=True)
        power = slope.square().sum(1, keepdim=True) + 1e-20
        search, previous = slope + (0 if previous is None else power / previous) * search, power
        with torch.no_grad():
            move = unit(decode(latents + 0.05 * unit(search)) - generated)
        rest = rest - move * (rest * move).sum((1, 2, 3), keepdim=True)
    return unit(direction) - rest


def reparameterised(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    decode: Callable[[Tensor], Tensor],
    latents: Tensor,
    steps: int = 100,
    rate: float = 0.05,
    loss: Loss = margin,
    targets: Tensor | None = None,
) -> Tensor:
    """Reparameterisation (Athalye et al., 2018): search among the images `decode(z)`.

    Where a defence leaves those images as they are, attack `model` without it: pass the classifier
    behind the defence, or `bpda(defended, {path: "identity"})`. The search starts at `latents`.
    """
    x, y, threat = checked(x, y, threat)
    best, weights = Best(x, y), torch.ones(len(x), device=x.device)
    with with_gradients():
        latents = latents.detach().clone().requires_grad_()
        optimizer = torch.optim.Adam([latents], rate)
        for _ in range(steps):
            generated = decode(latents)
            inside = threat.project(generated.detach(), x)
            scores = attackable(model)(generated)
            outside = (generated - inside).flatten(1).square().sum(1)
            total = (weights * outside - loss(scores, y, targets)).sum()
            (latents.grad,) = torch.autograd.grad(total, latents)
            optimizer.step()
            best.offer(inside, scores_of(model, inside))
            # An image that fools the model comes back towards the threat; others may roam.
            is_fooled = margin(scores.detach(), y) > 0
            weights = (weights * torch.where(is_fooled, 1.2, 0.9)).clamp(1e-3, 1e4)
    return best.points
