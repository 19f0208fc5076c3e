"""`explain`: each class's closest image, as in the paper's Figures 3 and 4."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from preimage.data.validation import as_tensor, check_images
from preimage.errors import require
from preimage.inversion.classifier import InversionClassifier
from preimage.models.loader import as_model
from preimage.runtime.files import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_SHEET_CLASSES = 100


@dataclass(frozen=True, eq=False)
class Explanation:
    label: str
    unfamiliar: bool
    classes: list[str]
    losses: Tensor
    """`[classes]`."""
    seen: Tensor = field(repr=False)
    """`[C, H, W]`: the image as the model saw it, prepared and behind any tone curve."""
    images: Tensor = field(repr=False)
    """`[classes, C, H, W]`."""

    def figure(self) -> "Figure":
        from preimage.reports.explanation import explanation_figure

        arrays = (self.seen.numpy(), self.images.numpy(), self.losses.numpy())
        return explanation_figure(*arrays, self.classes, self.unfamiliar)

    def save(self, path: PathLike) -> None:
        from preimage.reports.figures import save_figure

        save_figure(self.figure(), path)


def explain(
    model: InversionClassifier | PathLike, image: PathLike | Image.Image | Tensor
) -> Explanation:
    """Show why a model gives an image its label.

    Args:
        model: A model, its bundled name or its file.
        image: An image file or a PIL image. A tensor `[C, H, W]` is taken as already prepared.

    Returns:
        The label, and each class's closest image with its loss. `save(path)` draws them.

    Raises:
        Error: The model cannot be loaded, or the image cannot be read.
    """
    model = as_model(model)
    x = (
        model.prepare(image)
        if isinstance(image, Image.Image | str | os.PathLike)
        else as_tensor(image, "the image")
    )
    x = check_images(x[None] if x.dim() == 3 else x, model.input_shape).detach()
    require(len(x) == 1, f"explain takes one image, not {len(x)}")
    found = model.invert(x)
    return Explanation(
        label=model.classes[int(found.labels)],
        unfamiliar=bool(model.is_unfamiliar(x, -found.losses)),
        classes=list(model.classes),
        losses=found.losses[0].cpu(),
        seen=model.seen(x)[0].cpu(),
        images=found.images[0].cpu(),
    )


def save_samples(model: InversionClassifier, path: PathLike, columns: int = 16) -> None:
    """Draw a sheet of random images from the generator, with one row for each class.

    Args:
        model: A trained model.
        path: The picture to write. It replaces only an earlier sheet.
        columns: The images of each class.

    Raises:
        Error: `path` holds another file, or cannot be written.
    """
    from preimage.reports.pictures import save_sheet

    labels = torch.arange(min(len(model.classes), _MAX_SHEET_CLASSES)).repeat_interleave(columns)
    save_sheet(model.generate(labels).unflatten(0, (-1, columns)).cpu().numpy(), path)
