"""Arrays of images in the layouts and scales that people keep them in."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preimage.data.limits import check_size
from preimage.data.sources.splits import SPLIT_NAMES, choose
from preimage.errors import Error, first_line, require

Array = NDArray[Any]


def channels_first(images: Array, source: object) -> Array:
    """`[N, C, H, W]`, from that, from `[N, H, W, C]` or from `[N, H, W]`."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images
    if images.ndim == 4 and images.shape[3] in (1, 3):
        return images.transpose(0, 3, 1, 2)
    raise Error(
        f"{source} must hold images as [N, H, W], [N, C, H, W] or [N, H, W, C], "
        f"with 1 or 3 channels, not {list(images.shape)}"
    )


def unit_scale(images: Array, source: object) -> NDArray[np.float32]:
    """Pixels in [0, 1], from that, from whole numbers up to 255, or from 16 bits."""
    require(images.dtype.kind in "buif", f"the pixels of {source} are {images.dtype}, not numbers")
    require(images.size, f"{source} holds no images")
    low, high = float(images.min()), float(images.max())
    require(low == low and high == high, f"the images of {source} contain NaN")
    if images.dtype == np.uint8 or (images.dtype == np.uint16 and high > 255):
        white = np.iinfo(images.dtype).max
    elif low >= 0 and high <= 1:
        white = 1
    elif low >= 0 and high <= 255 and (images == np.floor(images)).all():
        white = 255
    else:
        raise Error(
            f"the pixel values of {source} run from {low:.4g} to {high:.4g}: "
            "they must lie in [0, 1], or be whole numbers from 0 to 255"
        )
    return np.divide(images, white, dtype=np.float32, order="C")


def read_npz(path: Path, split: str) -> tuple[Array, Array]:
    """Images and labels as in Keras (`x_train`), MedMNIST (`train_images`), or unsplit."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}
            images, labels = (members[key] for key in _keys(set(members), split, path))
            return _read_member(archive, images, path), _read_member(archive, labels, path)
    except Error:
        raise
    except (zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{path} is damaged, or not an .npz file: {first_line(error)}") from error
    except Exception as error:  # A damaged header fails in zipfile or NumPy, in many ways.
        raise Error(f"cannot read {path}: {first_line(error)}") from error


def _keys(members: set[str], split: str, path: Path) -> tuple[str, str]:
    parts = {
        part: keys
        for name, part in SPLIT_NAMES.items()
        for keys in [(f"x_{name}", f"y_{name}"), (f"{name}_images", f"{name}_labels")]
        if members.issuperset(keys)
    }
    if parts:
        return choose(parts, split, path)
    for keys in [("images", "labels"), ("x", "y")]:
        if members.issuperset(keys):
            return keys
    raise Error(
        f"{path} holds {sorted(members)[:12]}; expected x_train and y_train, "
        "train_images and train_labels, or images and labels"
    )


def _read_member(archive: zipfile.ZipFile, name: str, path: Path) -> Array:
    npy = np.lib.format
    with archive.open(name) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        check_size(shape, path)
        require(
            not dtype.hasobject, f"{name} in {path} is pickled, and so unsafe: save plain arrays"
        )
        require(dtype.itemsize <= 4096, f"{name} in {path} holds neither pixels nor labels")
        file.seek(0)
        array: Array = npy.read_array(file, allow_pickle=False)
        # The archive's checksum is only compared at the end of a member.
        require(not file.read(1), f"{path} is damaged: {name} is longer than its header says")
        return array
