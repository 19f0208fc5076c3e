"""`smooth`: any classifier, made provable in L2 by a vote under noise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from preimage.certificate import Certificate
from preimage.data.validation import check_images
from preimage.errors import require
from preimage.smoothing.vote import Scorer, Vote, proves
from preimage.targets.kinds import open_target
from preimage.targets.model_state import frozen
from preimage.targets.target import Target, normalisation
from preimage.threats import Threat

_BATCH_SIZE = 256


class Smoothed(nn.Module):
    """Gives an image the class that `network` gives most of its noisy copies.

    The proofs are about the vote of infinitely many copies, which each call only samples.
    """

    def __init__(self, target: Target, vote: Vote, mean: Any, std: Any, clip: bool) -> None:
        super().__init__()
        self.target, self.network, self.vote = target, target.module, vote
        self.mean, self.std, self.clip = mean, std, clip
        self.classes = target.names
        self.preparation = getattr(target.module, "preparation", None)
        self.training = False

    @property
    def sigma(self) -> float:
        return self.vote.sigma

    @property
    def confidence(self) -> float:
        """The probability that each image's proof is true."""
        return self.vote.confidence

    def forward(self, x: Tensor) -> Tensor:
        """`[N, classes]`: the log of each class's share of `draws` votes. It never abstains."""
        with self._scorer(x := check_images(x)) as scorer:
            return self.vote.scores(scorer, x)

    def predict(self, x: Tensor) -> Tensor:
        """`[N]`: each image's class, or −1 to abstain where `draws` votes leave it in doubt."""
        with self._scorer(x := check_images(x)) as scorer:
            return self.vote.predict(scorer, x)

    def proves(self, threat: str | Threat) -> bool:
        """Whether `threat`, which may be a bare norm, is of L2."""
        return proves(threat)

    def certify(self, x: Tensor, threat: str | Threat) -> Tensor:
        """bool `[N]`: the `proved` of the `certificate` for `threat`."""
        return self.certificate(x, Threat.parse(threat)).proved

    def radius(self, x: Tensor, norm: str = "l2") -> Tensor:
        """`[N]`: the `radii` of the `certificate` for `norm`."""
        return self.certificate(x, Threat.kind(norm).norm).radii

    def certificate(self, x: Tensor, threat: str | Threat) -> Certificate:
        """Prove, with the model's `confidence`, that the vote stays the same near each image.

        Args:
            x: Images `[N, C, H, W]` in [0, 1].
            threat: An L2 threat to prove, or `l2` to find the largest radius.

        Returns:
            For each image, its label and what was proved.

        Raises:
            Error: The images are not valid, or the threat is not of L2.
        """
        with self._scorer(x := check_images(x)) as scorer:
            return self.vote.certificate(scorer, x, threat)

    @contextmanager
    def _scorer(self, x: Tensor) -> Iterator[Scorer]:
        target = self.target
        require(x.dtype in (torch.float32, torch.float64), "noise needs float32 or float64 images")
        if self.mean is not None or self.std is not None:
            target.normalisation = normalisation(self.mean, self.std, x.shape[1])
        # In training mode, batch norm would make each vote depend on the others.
        with frozen(self.network, None) as target.module:
            if not hasattr(target, "readout"):
                probe = x.detach()[:1] if len(x) else x.new_zeros(1, *x.shape[1:])
                target.connect(probe, torch.zeros(1, dtype=torch.long), None, _BATCH_SIZE)
            is_known = target.readout.form != "labels" or target.names
            require(is_known, "to be smoothed, a model must return scores, or name its `classes`")
            yield (lambda noisy: target(noisy.clamp(0, 1))) if self.clip else target


def smooth(
    network: Any,
    sigma: float,
    *,
    mean: Any = None,
    std: Any = None,
    clip: bool = False,
    draws: int = Vote.draws,
    radius_draws: int = Vote.radius_draws,
    max_draws: int = Vote.max_draws,
    confidence: float = Vote.confidence,
) -> Smoothed:
    """Make a classifier provable in L2, by randomised smoothing.

    Args:
        network: Any model that `audit` takes. Train it with noise first: see `harden`.
        sigma: The deviation of the Gaussian noise, on pixels in [0, 1].
        mean: Taken from each channel after the noise, if the network expects that.
        std: What each channel is then divided by.
        clip: Bring noisy images back into [0, 1], for a network that takes no others.
        draws: Noisy copies of each image in `forward` and `predict`, and to choose a proof's class.
        radius_draws: Further copies in `radius`.
        max_draws: The most further copies in `certify`, which stops as soon as it knows.
        confidence: The probability that each image's proof is true.

    Returns:
        A module with `forward`, `predict`, `certify`, `radius` and `certificate`.

    Raises:
        Error: The network or a setting is not valid.
    """
    vote = Vote(sigma, draws, radius_draws, max_draws, confidence)
    return Smoothed(open_target(network), vote, mean, std, clip)
