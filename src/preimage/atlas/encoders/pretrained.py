"""A frozen network of transformers, whose features are whitened. It carries no threat."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from preimage.atlas.encoders.base import Encoder
from preimage.atlas.encoders.denoiser import Denoiser
from preimage.runtime.kernels import distances, full_precision, linear
from preimage.targets import hub_loader
from preimage.targets.hub_processor import colour_map

_BATCH_SIZE = 32
_FITTED = "origin", "whitening", "thumbnails", "thumbnail_features", "thumbnail_labels"
_CONFIGURATION, _WEIGHTS = ("config.json", "preprocessor_config.json"), "model.safetensors"


class Pretrained(nn.Module, Encoder):
    kind = "pretrained"
    mix: Tensor
    offset: Tensor
    origin: Tensor
    whitening: Tensor
    """`[D, F]`, after which features vary about alike in every direction within a class."""
    thumbnails: Tensor
    """`[M, C, h, w]`, of training images, in levels from 0 to 255."""
    thumbnail_features: Tensor
    thumbnail_labels: Tensor

    def __init__(
        self, loaded: hub_loader.Pretrained, shape: Sequence[int], side: int, denoises: bool
    ) -> None:
        """For images of `shape`, which the network gets as squares of `side` pixels."""
        super().__init__()
        self.network, self.processor = loaded.network, loaded.processor
        self.shape, self.side = list(shape), side
        self.denoiser = Denoiser(shape) if denoises else None
        mix, offset = colour_map(self.processor, getattr(self.network.config, "num_channels", 3))
        self.register_buffer("mix", torch.from_numpy(mix).float(), persistent=False)
        self.register_buffer("offset", torch.from_numpy(offset).float(), persistent=False)
        for name in _FITTED:
            self.register_buffer(name, torch.empty(0))

    def raw_features(self, x: Tensor) -> Tensor:
        """`[N, F]`: the mean over the places, and for a transformer its first token as well."""
        x = x if self.denoiser is None else self.denoiser(x).clamp(0, 1)
        if x.shape[2:] != (self.side, self.side):
            shrinks = max(x.shape[2:]) > self.side
            x = functional.interpolate(x, self.side, mode="bilinear", antialias=shrinks)
        colours = x.permute(0, 2, 3, 1).expand(-1, -1, -1, len(self.mix))
        # A model of images and text keeps its two halves apart.
        network = getattr(self.network, "vision_model", self.network)
        options = {"interpolate_pos_encoding": True}
        options = options if options.keys() <= set(_arguments(network)) else {}
        pixels = (colours @ self.mix + self.offset).permute(0, 3, 1, 2)
        output = network(pixel_values=pixels.to(self.network.dtype), return_dict=True, **options)
        states = output.last_hidden_state.to(pixels.dtype)
        if states.dim() == 4:
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)

    def whitened(self, raw: Tensor) -> Tensor:
        return linear(raw - self.origin, self.whitening)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.whitened(self.raw_features(x))
        if not len(x):
            return x.new_zeros(0, len(self.whitening))
        with full_precision(x.device):
            return self.whitened(torch.cat([self.raw_features(p) for p in x.split(_BATCH_SIZE)]))

    def images(self, features: Tensor, labels: Tensor, start: Tensor | None) -> Tensor:
        """The training image of each class whose features are nearest."""
        apart = distances(features, self.thumbnail_features)
        nearest = apart.masked_fill_(labels[:, None] != self.thumbnail_labels, torch.inf).argmin(1)
        small = self.thumbnails[nearest] / 255
        return functional.interpolate(small, self.shape[1:], mode="bilinear")

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The network is kept as the hub keeps it, which later versions of transformers read."""
        with TemporaryDirectory() as folder, hub_loader.quiet():
            self.network.save_pretrained(folder, max_shard_size="1000GB")
            self.processor.save_pretrained(folder)
            files = {name: json.loads(Path(folder, name).read_bytes()) for name in _CONFIGURATION}
            weights = safetensors.torch.load(Path(folder, _WEIGHTS).read_bytes())
        tensors = {k: v for k, v in self.state_dict().items() if not k.startswith("network.")}
        tensors |= {f"network.{name}": weight for name, weight in weights.items()}
        tensors["thumbnails"] = self.thumbnails.byte()
        settings = {"shape": self.shape, "side": self.side, "denoises": bool(self.denoiser)}
        return settings | {"files": files}, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        weights = {k[8:]: v for k, v in tensors.items() if k.startswith("network.")}
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name in _CONFIGURATION:
                Path(folder, name).write_text(json.dumps(settings["files"][name]))
            safetensors.torch.save_file(weights, Path(folder, _WEIGHTS), {"format": "pt"})
            loaded = hub_loader.load_pretrained(folder, with_head=False)
        encoder = cls(loaded, settings["shape"], settings["side"], settings["denoises"])
        for name in _FITTED:
            setattr(encoder, name, tensors[name])
        if encoder.denoiser:
            own = {k[9:]: v for k, v in tensors.items() if k.startswith("denoiser.")}
            encoder.denoiser.load_state_dict(own)
        return encoder


def _arguments(network: nn.Module) -> list[str]:
    return list(inspect.signature(network.forward).parameters)
