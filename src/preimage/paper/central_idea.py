"""The test of the paper's central idea: that no generated image is near an adversarial one."""

from typing import Any

import torch
from torch import Tensor

from preimage.attacks.gradient import margin_pgd
from preimage.attacks.losses import margin
from preimage.targets.calls import scores_of
from preimage.threats import Threat


def familiar_mistake(model: Any, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """PGD for a rival that beats the true class, and is near enough for the image to be familiar.

    An attack that only wants a mistake strays far from every class, and so flatters the idea.
    """

    def with_floor(point: Tensor) -> Tensor:
        """The scores, and in a last column the least that a familiar image's winner has."""
        scores = model(point)
        floor = -model.unfamiliar_above / model.novelty(point, -torch.ones_like(scores))
        return torch.cat([scores, floor[:, None]], 1)

    def lead_over_both(scores: Tensor, y: Tensor, _: Tensor | None) -> Tensor:
        own, floor = scores.gather(1, y[:, None])[:, 0], scores[:, -1]
        return margin(scores[:, :-1], y) - (floor - own).relu()

    return margin_pgd(with_floor, x, y, threat, loss=lead_over_both, confidence=None)


def class_losses(
    model: Any, clean: Tensor, attacked: Tensor, y: Tensor, batch_size: int
) -> dict[str, Any]:
    """The loss of the true class and of the best rival, for each clean and attacked image."""
    values: dict[str, Any] = {}
    for name, x in [("clean", clean), ("attacked", attacked)]:
        scores = scores_of(model, x, batch_size)
        own = -scores.gather(1, y[:, None])[:, 0]
        values[name] = torch.stack([own, own - margin(scores, y)]).tolist()
    is_unfamiliar = model.is_unfamiliar(x, scores)
    # An attack that wins and still looks familiar is one that the generator came close to.
    is_reached = (scores.argmax(1) != y) & ~is_unfamiliar
    share = float(is_reached.double().mean())
    return values | {"unfamiliar": is_unfamiliar.tolist(), "accuracy": 1 - share}
