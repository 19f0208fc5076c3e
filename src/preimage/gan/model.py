"""The paper's classifier: a conditional GAN, inverted by iteration."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from preimage.data.pictures.preparation import Preparation
from preimage.gan.settings import GanSettings
from preimage.inversion.iterative import IterativeClassifier
from preimage.runtime.kernels import InPrecision, fast_dtype
from preimage.runtime.seeds import seeded


class GanClassifier(IterativeClassifier):
    kind = "gan"
    encoder: nn.Module

    def __init__(
        self, settings: GanSettings, classes: Sequence[str], preparation: Preparation
    ) -> None:
        """A classifier with untrained networks."""
        with seeded("weights"), torch.inference_mode(False):
            generator = settings.generator(preparation.shape, len(classes))
            encoder = settings.encoder(preparation.shape, len(classes))
        super().__init__(generator, settings.latent_size, classes, preparation, encoder)
        self.requires_grad_(False)
        self.settings = settings
        self._quick: tuple[object, tuple[nn.Module, nn.Module]] | None = None

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return asdict(self.settings), self.state_dict()

    @classmethod
    def restore(
        cls,
        settings: dict[str, Any],
        tensors: dict[str, Tensor],
        classes: Sequence[str],
        preparation: Preparation,
    ) -> "GanClassifier":
        model = cls(GanSettings(**settings), classes, preparation)
        model.load_state_dict(tensors)
        return model

    def _quick_networks(self) -> tuple[nn.Module, nn.Module]:
        dtype = fast_dtype(self.device)
        if self._anchor.dtype != torch.float32 or dtype == torch.float32:
            return self.generator, self.encoder
        # The copies are made again whenever the weights move or change.
        version = [(weight.data_ptr(), weight._version) for weight in self.parameters()]
        if self._quick is None or self._quick[0] != version:
            copies = InPrecision(self.generator, dtype), InPrecision(self.encoder, dtype)
            self._quick = version, copies
        return self._quick[1]
