"""The decision rule (equation 6) as an `nn.Module`, with equation 7 as its gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from preimage.certificate import Certificate
from preimage.data.pictures.preparation import Picture, Preparation
from preimage.data.validation import check_images
from preimage.errors import Error, require
from preimage.runtime.file_kinds import is_model
from preimage.runtime.files import PathLike, check_replaceable
from preimage.runtime.kernels import full_precision
from preimage.runtime.model_file import write_model
from preimage.threats import Threat


@dataclass(frozen=True, eq=False)
class Inversion:
    """The closest image that each class can generate."""

    losses: Tensor
    """`[N, classes]`, the objective of equation 4."""
    latents: Tensor
    """`[N, classes, d]`."""
    images: Tensor
    """`[N, classes, C, H, W]`."""

    @property
    def labels(self) -> Tensor:
        return self.losses.argmin(1)


class InversionClassifier(nn.Module, ABC):
    """Scores each class by minus the loss of the closest image that it can generate."""

    kind: str
    """The generator's name in a model file."""
    _anchor: Tensor

    def __init__(self, classes: Sequence[str], preparation: Preparation) -> None:
        super().__init__()
        self.classes = [str(name) for name in classes]
        require(len(self.classes) >= 2, "a classifier needs 2 classes or more")
        require(len(set(self.classes)) == len(self.classes), "class names must differ")
        self.preparation = preparation
        self.unfamiliar_above: float | None = None
        """An image whose `novelty` is above this is like nothing that the model was trained on."""
        self.record: dict[str, Any] = {}
        """How the model was trained, and what it reached on held-out images."""
        # Follows `.to()`, so that the model knows its device and precision.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of an image."""
        return self.preparation.shape

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    @abstractmethod
    def chunk_size(self) -> int:
        """How many images are inverted at once."""

    @abstractmethod
    def _solve(self, x: Tensor) -> Inversion:
        """Invert one chunk of `query` images. Runs without a graph."""

    @abstractmethod
    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The settings and tensors that rebuild the generator."""

    @abstractmethod
    def generate(self, labels: Tensor, seed: int = 0) -> Tensor:
        """A random image `[N, C, H, W]` of each class in `labels [N]`."""

    def losses(self, x: Tensor) -> Tensor:
        """`[N, classes]` for one chunk of `query` images, unchecked and without a graph."""
        return self._solve(x).losses

    def query(self, x: Tensor) -> Tensor:
        """What the generator's output is compared with: an image, or its features."""
        return x

    def seen(self, x: Tensor) -> Tensor:
        """The image that those of `invert` are to be compared with."""
        return x

    def forward(self, x: Tensor) -> Tensor:
        """Scores `[N, classes]` for images `[N, C, H, W]` in [0, 1]."""
        return self.feature_scores(self.query(self._checked(x)))

    def feature_scores(self, x: Tensor) -> Tensor:
        """The scores of what `query` gives."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return -self._by_chunk(x, lambda part: [self.losses(part)])[0]
        found = self._invert(x)
        # Equation 7: the loss moves with x as if the closest image stood still.
        residuals = torch.sub(x.detach()[:, None], found.images, out=found.images).flatten(2)
        with full_precision(x.device):
            moved = (x - x.detach()).flatten(1)[:, None] @ residuals.mT
        return -(found.losses + 2 * moved[:, 0])

    def predict(self, x: Tensor) -> Tensor:
        """`[N]`: the index of each image's class. With many classes it beats `forward`'s argmax."""
        return self.leading(x, 1).argmax(1)

    def leading(self, x: Tensor, places: int) -> Tensor:
        """The scores, without a graph. A class outside the best `places` may get −∞ instead."""
        return self.forward(x.detach() if isinstance(x, Tensor) else x)

    def invert(self, x: Tensor) -> Inversion:
        """Each class's closest image to each of `x [N, C, H, W]`, with its latent and loss."""
        return self._invert(self.query(self._checked(x)))

    def prepare(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Turn a person's images into this model's input.

        Args:
            images: A PIL image or an image file, or several.

        Returns:
            `[N, C, H, W]` in [0, 1], on the model's device.

        Raises:
            Error: An image cannot be read, or its depth is unknown.
        """
        return torch.from_numpy(self.preparation(images)).to(self._anchor)

    def novelty(self, x: Tensor, scores: Tensor) -> Tensor:
        """`[N]`: the least loss, over the image's contrast. By loss alone, dim images are near."""
        pixels = self.query(x).flatten(1)
        contrast = (pixels - pixels.mean(1, keepdim=True)).square().sum(1)
        return -scores.amax(1) / (contrast + 1).sqrt()

    def is_unfamiliar(self, x: Tensor, scores: Tensor | None = None) -> Tensor:
        """bool `[N]`: no class can generate anything near the image. `scores` saves a pass."""
        if scores is None:
            scores = self.leading(x := self._checked(x), 1)
        limit = torch.inf if self.unfamiliar_above is None else self.unfamiliar_above
        return self.novelty(x.to(scores), scores) > limit

    def probabilities(self, scores: Tensor) -> Tensor:
        """`[N, classes]`, from the model's `scores`, calibrated on held-out clean images."""
        return (scores / self.record.get("temperature", 1.0)).softmax(1)

    @property
    def has_proofs(self) -> bool:
        """Whether the model has a proof for any threat."""
        return False

    @property
    def confidence(self) -> float | None:
        """How sure a proof is: 1.0 if it is exact, and None for a model without proofs."""
        return None

    def proves(self, threat: str | Threat) -> bool:
        """Whether the model has proofs against a threat, or in a norm such as `l2`."""
        return self.has_proofs

    def certificate(
        self, x: Tensor, threat: str | Threat, labels: Tensor | None = None
    ) -> Certificate:
        """Each image's label, and what is proved of it: at a threat, or in a bare norm."""
        raise Error("this model is inverted by iteration, which proves nothing: use an atlas model")

    def certify(self, x: Tensor, threat: str | Threat) -> Tensor:
        """bool `[N]`: the `proved` of the `certificate` for `threat`."""
        return self.certificate(x, Threat.parse(threat)).proved

    def radius(self, x: Tensor, norm: str = "l2") -> Tensor:
        """`[N]`: the `radii` of the `certificate` for `norm`."""
        return self.certificate(x, Threat.kind(norm).norm).radii

    def save(self, path: PathLike) -> None:
        """Write the model as one safetensors file, whole or not at all.

        Args:
            path: The file to write. Only another model file is replaced.

        Raises:
            Error: `path` holds something else, or cannot be written.
        """
        check_replaceable(path, is_model)
        settings, tensors = self.stored()
        description = {
            "generator": self.kind,
            "settings": settings,
            "classes": self.classes,
            "preparation": asdict(self.preparation),
            "unfamiliar_above": self.unfamiliar_above,
            "record": self.record,
        }
        write_model(path, description, tensors)

    def _checked(self, x: Tensor) -> Tensor:
        return check_images(x, self.input_shape).to(self._anchor)

    def _invert(self, x: Tensor) -> Inversion:
        return Inversion(*self._by_chunk(x, lambda part: list(vars(self._solve(part)).values())))

    def _by_chunk(
        self, x: Tensor, compute: Callable[[Tensor], list[Tensor]], size: int | None = None
    ) -> list[Tensor]:
        """`compute` without a graph, on chunks small enough to bound memory."""
        x, size = x.detach(), size or self.chunk_size
        with torch.no_grad(), full_precision(x.device):
            if not len(x):
                return [part[:0] for part in compute(x.new_zeros(1, *x.shape[1:]))]
            first = compute(x[:size])
            if len(x) <= size:
                return first
            wholes = [part.new_empty(len(x), *part.shape[1:]) for part in first]
            for start in range(0, len(x), size):
                parts = compute(x[start : start + size]) if start else first
                for whole, part in zip(wholes, parts, strict=True):
                    whole[start : start + size] = part
            return wholes
