"""Attacks from pyautoattack and Foolbox, behind the same signature as ours."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from preimage.attacks.losses import Loss, cross_entropy, margin
from preimage.errors import require
from preimage.runtime.seeds import seeded
from preimage.targets.calls import Model, attackable, checked, scores_of, with_gradients
from preimage.threats import L2, Threat

# AutoAttack logs zero gradients; the audit reports them itself.
_QUIET = logging.Logger("preimage.apgd", logging.CRITICAL)


@contextmanager
def _own_random_state() -> Iterator[int]:
    """A seed drawn from the caller's generator, which the libraries would otherwise reseed."""
    seed = int(torch.randint(2**31, ()))
    with seeded(seed), with_gradients(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield seed


def _checked(x: Tensor, y: Tensor, threat: str | Threat) -> tuple[Tensor, Tensor, Threat]:
    x, y, threat = checked(x, y, threat)
    require(threat.library_name, f"this attack is for l2 and linf, not {threat.norm}")
    return x, y, threat


def apgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 100,
    loss: Loss = cross_entropy,
    targets: Tensor | None = None,
) -> Tensor:
    """One run of Auto-PGD (Croce and Hein, 2020), on any of our losses."""
    from pyautoattack.autopgd_base import APGDAttack

    x, y, threat = _checked(x, y, threat)
    if not len(x):
        return x
    with _own_random_state():
        attack = APGDAttack(
            attackable(model),
            steps,
            threat.library_name,
            eps=threat.radius,
            loss="dlr",
            logger=_QUIET,
        )
        # Its own DLR loss needs three classes, and four with a target.
        attack.dlr_loss = lambda scores, y: loss(
            scores, y, None if targets is None else targets.clone()
        )
        attack.init_hyperparam(x)
        highest_loss, survived, _, fooling = attack.attack_single_run(x.float(), y)
    return threat.project(highest_loss.where(survived.view(-1, 1, 1, 1), fooling).detach().to(x), x)


def fab(
    model: Model, x: Tensor, y: Tensor, threat: str | Threat, *, steps: int = 100, rivals: int = 9
) -> Tensor:
    """The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020), at the best `rivals`."""
    from pyautoattack.fab_pt import FABAttack_PT

    x, y, threat = _checked(x, y, threat)
    if not len(x):
        return x
    rivals = min(rivals, scores_of(model, x[:1]).shape[1] - 1)
    with _own_random_state() as seed:
        attack = FABAttack_PT(
            attackable(model),
            threat.library_name,
            n_iter=steps,
            eps=threat.radius,
            seed=seed,
            targeted=True,
            n_target_classes=rivals,
        )
        return threat.project(attack.perturb(x.float(), y).detach().to(x), x)


def autoattack(model: Model, x: Tensor, y: Tensor, threat: str | Threat) -> Tensor:
    """Standard AutoAttack (Croce and Hein, 2020), less the parts that cannot run on this input."""
    from pyautoattack import AutoAttack

    x, y, threat = _checked(x, y, threat)
    if not len(x):
        return x
    classes, (height, width) = scores_of(model, x[:1]).shape[1], x.shape[2:]
    with _own_random_state() as seed:
        attack = AutoAttack(
            _AsModule(model),
            device=x.device,
            eps=threat.radius,
            norm=threat.library_name,
            seed=seed,
        )
        attack.logger = attack.apgd.logger = attack.apgd_targeted.logger = _QUIET
        for part in (attack.apgd_targeted, attack.fab):
            part.n_target_classes = min(part.n_target_classes, classes - 1)
        if classes < 4:
            # Its DLR loss divides by a gap between the first and the fourth score.
            attack.apgd_targeted.dlr_loss_targeted = lambda scores, labels: margin(
                scores, labels, attack.apgd_targeted.y_target
            )
        if not (threat.is_box or height == width >= 15):
            attack.attacks_to_run.remove("square")
        found = attack.run_standard_evaluation(x.float(), y, batch_size=len(x))[0]
    return threat.project(found.to(x), x)


class _AsModule(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.call = attackable(model)

    def forward(self, x: Tensor) -> Tensor:
        return self.call(x).float()


def _foolbox(
    name: str,
    settings: dict[str, Any],
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    **extra: Any,
) -> Tensor:
    """Foolbox looks for the smallest change; what lies outside the threat is projected into it."""
    if not len(x):
        return x
    with _own_random_state():
        # Foolbox imports GitPython for its model zoo, and that raises where git is missing.
        with patch.dict(os.environ, GIT_PYTHON_REFRESH="quiet"):
            import foolbox.attacks
        from foolbox.models.pytorch import PyTorchModel

        wrapped = PyTorchModel(_AsModule(model).eval(), bounds=(0, 1), device=x.device)
        found = getattr(foolbox.attacks, name)(**settings).run(wrapped, x, y, **extra)
    return threat.project(found.detach().where(found.isfinite(), x), x)


def carlini_wagner(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 200,
    searches: int = 6,
    confidence: float = 0.0,
) -> Tensor:
    """Carlini and Wagner's L2 attack (2017)."""
    x, y, threat = _checked(x, y, threat)
    require(isinstance(threat, L2), "the Carlini–Wagner attack is for L2 threats")
    settings = {"steps": steps, "binary_search_steps": searches, "confidence": confidence}
    settings |= {"initial_const": 0.1, "stepsize": 0.05}
    found = _foolbox(
        "L2CarliniWagnerAttack", settings, model, x, y, threat.unbounded(x.shape[1:].numel())
    )
    # Foolbox returns a black image where it failed.
    return threat.project(found.where(found.flatten(1).any(1).view(-1, 1, 1, 1), x), x)


def deepfool(
    model: Model, x: Tensor, y: Tensor, threat: str | Threat, *, steps: int = 50
) -> Tensor:
    """DeepFool (Moosavi-Dezfooli et al., 2016)."""
    x, y, threat = _checked(x, y, threat)
    return _foolbox(f"{threat.library_name}DeepFoolAttack", {"steps": steps}, model, x, y, threat)


def hop_skip_jump(
    model: Model,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    steps: int = 20,
    queries: int = 200,
    pool: Tensor | None = None,
) -> Tensor:
    """HopSkipJump (Chen et al., 2020), which reads only the model's decisions.

    Each image starts from the nearest one in `pool` (by default x, and some noise) that the model
    gives another class, and makes up to `queries` at each step. One with no such start stays clean.
    """
    x, y, threat = _checked(x, y, threat)
    if not len(x):
        return x
    pool = torch.cat([x if pool is None else pool.to(x), torch.rand_like(x[:1].repeat(8, 1, 1, 1))])
    is_other = scores_of(model, pool, len(x)).argmax(1) != y[:, None]
    nearest = torch.cdist(x.flatten(1), pool.flatten(1)).where(is_other, torch.inf).argmin(1)
    has_start, found = is_other.any(1), x.clone()
    settings = {
        "steps": steps,
        "initial_gradient_eval_steps": min(queries, 100),
        "max_gradient_eval_steps": queries,
        "constraint": threat.norm,
    }
    # Foolbox keeps every query of a step in memory at once.
    for part in has_start.nonzero()[:, 0].split(max(1, 30_000_000 // (queries * x[0].numel()))):
        starts = pool[nearest[part]]
        found[part] = _foolbox(
            "HopSkipJumpAttack", settings, model, x[part], y[part], threat, starting_points=starts
        )
    return found
