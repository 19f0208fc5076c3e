"""Proofs that hold only with some confidence, as those of randomised smoothing do."""

from typing import Any

import torch
from scipy import stats
from torch import Tensor

from preimage.attacks.referee import Referee
from preimage.targets.criterion import is_right
from preimage.targets.target import Target
from preimage.threats import Threat

# The chance that an honest model's shard is accused.
_FALSE_ALARM = 1e-6


def is_sampled(target: Target) -> bool:
    confidence = getattr(target.module, "confidence", None)
    return hasattr(target.module, "certificate") and confidence is not None and confidence < 1


def sampled_radii(target: Target, x: Tensor, y: Tensor, claim: str | Threat) -> Tensor:
    """float64 `[N]`, for a threat or a bare norm. A proof counts only if its class is right."""
    module: Any = target.module
    found = module.certificate(x.clone(), str(claim))
    return (found.radii * is_right(found.labels, y.to(found.labels))).double().cpu()


def refuted(target: Target, referee: Referee, is_suspect: Tensor) -> Tensor:
    """bool `[N]`: the suspect proofs that fresh draws refute, if those clearly exceed their rate.

    Near its edge, a sound proof lets a few draws give another label.
    """
    module: Any = target.module
    is_refuted, index = torch.zeros_like(is_suspect), is_suspect.nonzero()[:, 0]
    found = module.certificate(referee.closest[index].clone(), str(referee.threat.scaled(0)))
    is_refuted[index] = (found.proved & ~is_right(found.labels, referee.y[index])).cpu()
    # An image may have two proofs, and the retest can err as well.
    rate = min(3 * (1 - module.confidence), 1)
    return is_refuted & (is_refuted.sum() > stats.binom.isf(_FALSE_ALARM, len(is_suspect), rate))
