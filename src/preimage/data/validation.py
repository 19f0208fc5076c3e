"""Checks on the tensors that a caller hands over."""

import numpy as np
import torch
from torch import Tensor

from preimage.errors import Error, first_line, require

# Attacks and finite differences overstep [0, 1] by rounding; a wrong scale does so by far more.
_RANGE_SLACK = 1e-3


def as_tensor(values: object, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(
            f"{what} must be a tensor or an array of numbers: {first_line(error)}"
        ) from None


def check_images(images: object, shape: tuple[int, ...] | None = None) -> Tensor:
    """`images` as floats `[N, C, H, W]` in [0, 1]. Bytes are scaled; floats must be so already."""
    x = as_tensor(images, "images")
    if x.dim() != 4 or (shape is not None and x.shape[1:] != shape):
        wanted = ", ".join(map(str, shape or "CHW"))
        raise Error(f"images must have the shape [N, {wanted}], not {list(x.shape)}")
    if not x.is_floating_point():
        require(x.dtype == torch.uint8, f"images must be floats in [0, 1] or uint8, not {x.dtype}")
        return x.float() / 255
    if x.numel():
        low, high = (bound.item() for bound in torch.aminmax(x.detach()))
        if not (low >= -_RANGE_SLACK and high <= 1 + _RANGE_SLACK):
            require(low == low and high == high, "the images contain NaN")
            raise Error(
                f"pixel values must lie in [0, 1], but these run from {low:.4g} to {high:.4g}: "
                "divide 0-255 values by 255, and keep any normalisation inside the model"
            )
    return x


def check_labels(labels: object, count: int) -> Tensor:
    """Class indices, int64 `[count]`, from those, from a column of them or from one-hot rows."""
    y = as_tensor(labels, "labels").detach()
    if y.dim() == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.dim() == 2 and len(y) == count:
        require(
            bool(((y == 0) | (y == 1)).all() and ((y == 1).sum(1) == 1).all()),
            f"the labels have the shape {list(y.shape)} but are not one-hot: "
            "give one class an image",
        )
        y = (y == 1).nonzero()[:, 1]
    require(
        y.shape == (count,), f"expected one label for each of {count} images, not {list(y.shape)}"
    )
    require(bool(((y == y.long()) & (y >= 0)).all()), "labels must be class indices: 0, 1, 2, ...")
    return y.long()
