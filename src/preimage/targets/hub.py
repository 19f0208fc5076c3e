"""An image classifier from the Hugging Face hub, or from such a model's local folder."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from preimage.data.pictures.preparation import Preparation
from preimage.errors import Error, first_line
from preimage.runtime.files import PathLike
from preimage.targets.hub_loader import is_pretrained, load_pretrained
from preimage.targets.hub_processor import colour_map, preparation_of
from preimage.targets.target import Target


class HubModel(nn.Module):
    """A classifier of transformers that maps images `[N, C, H, W]` in [0, 1] to scores.

    It has `classes` and a `preparation`, so it serves as `like` in `read`. `network` is
    transformers' own model.

    Args:
        source: `hf:NAME`, `hf:NAME@REVISION`, or a folder that `save_pretrained` wrote.

    Raises:
        Error: The model cannot be fetched, is unsafe to load, or is no image classifier.
    """

    mix: Tensor
    offset: Tensor

    def __init__(self, source: PathLike) -> None:
        super().__init__()
        loaded = load_pretrained(source, with_head=True)
        self.network, self.revision, config = loaded.network, loaded.revision, loaded.network.config
        self.classes = [str(config.id2label.get(n, n)) for n in range(len(config.id2label))]
        try:
            mix, offset = colour_map(loaded.processor, getattr(config, "num_channels", 3))
            self.preparation: Preparation = preparation_of(loaded.processor, mix, offset)
        except Exception as error:
            raise Error(f"cannot load {source}: {first_line(error)}") from error
        with torch.inference_mode(False):
            self.register_buffer("mix", torch.from_numpy(mix).float())
            self.register_buffer("offset", torch.from_numpy(offset).float())
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        # This leaves the channels last in memory, where convolutions run fastest on a CPU.
        normalised = (x.permute(0, 2, 3, 1) @ self.mix + self.offset).permute(0, 3, 1, 2)
        scores: Tensor = self.network(pixel_values=normalised, return_dict=True).logits
        return scores


class HubTarget(Target):
    dtypes, fixed_batches = (torch.float32,), ()

    def __init__(self, source: PathLike) -> None:
        super().__init__(model := HubModel(source), os.fspath(source))
        self.provenance = {"revision": model.revision} if model.revision else {}

    @staticmethod
    def accepts(model: Any) -> bool:
        return is_pretrained(model)
