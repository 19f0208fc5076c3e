"""An atlas behind an encoder that carries no threat, made provable by a vote under noise."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from preimage.atlas.model import AtlasClassifier
from preimage.certificate import Certificate
from preimage.data.pictures.preparation import Preparation
from preimage.inversion.classifier import Inversion
from preimage.smoothing.vote import Vote, proves
from preimage.threats import Threat


class SmoothedAtlas(AtlasClassifier):
    """Its scores are the log shares of a vote, in which the atlas labels noisy copies."""

    kind = "smoothed atlas"
    vote: Vote

    @classmethod
    def around(cls, atlas: AtlasClassifier, vote: Vote) -> "SmoothedAtlas":
        model = cls(atlas.state_dict(), atlas.encoder, atlas.classes, atlas.preparation)
        model.vote = vote
        return model

    @property
    def confidence(self) -> float:
        return self.vote.confidence

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = super().stored()
        return settings | {"vote": asdict(self.vote)}, tensors

    @classmethod
    def restore(
        cls,
        settings: dict[str, Any],
        tensors: dict[str, Tensor],
        classes: Sequence[str],
        preparation: Preparation,
    ) -> "SmoothedAtlas":
        atlas = AtlasClassifier.restore(settings, tensors, classes, preparation)
        return cls.around(atlas, Vote(**settings["vote"]))

    def plain_scores(self, x: Tensor) -> Tensor:
        """Minus the losses of `x` as it is, which may lie outside [0, 1]."""
        return self.feature_scores(self.query(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.vote.scores(self.plain_scores, self._checked(x))

    def leading(self, x: Tensor, places: int) -> Tensor:
        return self.forward(self._checked(x).detach())

    @torch.no_grad()
    def invert(self, x: Tensor) -> Inversion:
        """Of each image's mean features over as many noisy copies as a vote has."""
        x, draws = self._checked(x), self.vote.draws
        parts = [features for _, features in self.vote.noisy_outputs(self.query, x, draws)]
        return self._pictured(self._invert(torch.cat(parts).unflatten(0, (-1, draws)).mean(1)), x)

    def novelty(self, x: Tensor, scores: Tensor) -> Tensor:
        """`[N]`: the least loss without noise."""
        return -self.plain_scores(x.detach().to(self._anchor)).amax(1).to(scores)

    def proves(self, threat: str | Threat) -> bool:
        return proves(threat)

    def certificate(
        self, x: Tensor, threat: str | Threat, labels: Tensor | None = None
    ) -> Certificate:
        return self.vote.certificate(self.plain_scores, self._checked(x), threat, labels)
