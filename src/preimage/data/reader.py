"""`read`: labelled images from any source, prepared for training or for a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from preimage.data.class_names import index_labels, match_classes
from preimage.data.dataset import Data, sample_indices
from preimage.data.limits import check_size
from preimage.data.pictures.preparation import Preparation
from preimage.data.sources import folders, idx
from preimage.data.sources.arrays import Array, channels_first, read_npz, unit_scale
from preimage.data.sources.named import NAMED_SETS, fetch
from preimage.data.sources.splits import SPLIT_NAMES, choose
from preimage.data.sources.table import read_table
from preimage.data.validation import check_images
from preimage.errors import Error, first_line, require


class Like(Protocol):
    """A model, or other data: whatever says how to prepare images and order classes."""

    @property
    def classes(self) -> Sequence[str]: ...
    @property
    def preparation(self) -> Preparation | None: ...


@dataclass(frozen=True)
class _Request:
    split: str
    preparation: Preparation | None
    size: tuple[int, int] | None
    digits: bool
    reduce: bool
    limit: int | None
    seed: int

    def preparation_for(self, shape: Sequence[int]) -> Preparation:
        channels, height, width = shape
        size = self.size or (None if self.reduce else (height, width))
        suited = Preparation.suited_to((channels, height, width), size, self.digits)
        return self.preparation or suited


def read(
    source: Any,
    split: str | None = None,
    *,
    like: Like | None = None,
    size: tuple[int, int] | None = None,
    digits: bool = False,
    reduce: bool = True,
    limit: int | None = None,
    seed: int = 0,
) -> Data:
    """Read labelled images.

    `source` is `"mnist"` or `"fashion-mnist"`; a folder with a subfolder for each class; IDX,
    `.npz` or CSV files; a pair `(images, labels)`; or a torch `Dataset` of such pairs.
    `split` picks the part of a source that has several: by default `train`, or with `like`, `test`.
    `like` is a model, whose preparation and class order are used. Without it, `size` (height,
    width) and `digits` (centring and ink correction) set the preparation, and large photos are
    made small enough to train on unless `reduce` is False. `limit` takes a stratified sample.
    """
    split = split or ("train" if like is None else "test")
    require(split in SPLIT_NAMES, f"unknown split {split!r}: use train, val or test")
    request = _Request(
        SPLIT_NAMES[split],
        None if like is None else like.preparation,
        size,
        digits,
        reduce,
        limit,
        seed,
    )
    if isinstance(source, Data):
        data = _prepare_again(source, request)
    elif isinstance(source, str) and source in NAMED_SETS:
        data = _read_named(source, request)
    elif isinstance(source, str | os.PathLike):
        data = _read_path(Path(source).expanduser(), request)
    else:
        data = _read_memory(source, request)
    data = data.sample(limit, seed)
    if like is None or tuple(like.classes) in ((), data.classes):
        return data
    present, labels = data.labels.unique(return_inverse=True)
    places = match_classes([data.classes[index] for index in present], like.classes)
    labels = torch.tensor(places, dtype=torch.long)[labels]
    return replace(data, labels=labels, classes=tuple(like.classes))


def _prepare_again(data: Data, request: _Request) -> Data:
    if not (request.preparation or request.size or request.digits):
        return data
    wanted = request.preparation_for(data.images.shape[1:])
    if wanted.shape == data.images.shape[1:] and not request.digits:
        return replace(data, preparation=wanted)
    return replace(data, images=_prepare(data.images.cpu().numpy(), wanted), preparation=wanted)


def _read_named(name: str, request: _Request) -> Data:
    require(
        not os.path.exists(name),
        f"{name!r} is both a named data set and a path here: write ./{name} for the path, "
        "or run from another folder for the named set",
    )
    split = choose({"train": "train", "test": "test"}, request.split, name)
    images, labels = map(idx.read_idx, fetch(name, split))
    pixels = torch.from_numpy(unit_scale(images[:, None], name))
    _, _, height, width = pixels.shape
    named = NAMED_SETS[name]
    preparation = Preparation((1, height, width), named.digits)
    return _prepare_again(
        Data(pixels, torch.tensor(labels).long(), named.classes, preparation), request
    )


def _read_path(path: Path, request: _Request) -> Data:
    require(
        os.path.exists(path),
        f"found no data at {path}: give a folder, a file, or one of {', '.join(NAMED_SETS)}",
    )
    if path.is_dir():
        if not (parts := idx.image_files(path)):
            return _read_folder(path, request)
        path = choose(parts, request.split, path)
    labels: object
    if idx.is_idx(path):
        require("images" in path.name, f"{path} is not the IDX file of the images")
        images, labels = idx.read_idx(path), idx.read_idx(idx.label_file(path))
    elif path.suffix.lower() == ".npz":
        images, labels = read_npz(path, request.split)
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        known = request.preparation.shape if request.preparation else None
        images, labels = read_table(path, (1, *request.size) if request.size else known)  # type: ignore[assignment]
    else:
        raise Error(f"{path} is not labelled data: give a folder of classes, or IDX, .npz or CSV")
    return _from_arrays(images, labels, request, path)


def _read_folder(folder: Path, request: _Request) -> Data:
    paths, names = folders.labelled_files(folder, request.split)
    indices, classes = index_labels(names, folder)
    # Sampling first spares decoding the rest.
    chosen = sample_indices(torch.from_numpy(indices), request.limit, request.seed)
    paths, labels = [paths[i] for i in chosen.tolist()], torch.from_numpy(indices)[chosen]
    preparation = request.preparation or request.preparation_for(folders.typical_shape(paths))
    check_size((len(paths), *preparation.shape), folder)
    images = np.empty((len(paths), *preparation.shape), np.float32)
    for row, (_, levels) in enumerate(folders.decode_each(paths, preparation)):
        if isinstance(levels, Error):
            raise levels
        images[row] = levels
    return Data(torch.from_numpy(images).div_(255), labels, classes, preparation, tuple(paths))


def _read_memory(source: Any, request: _Request) -> Data:
    names = getattr(source, "classes", None)
    try:
        if isinstance(source, torch.utils.data.Dataset):
            is_indexed = hasattr(source, "__len__")
            items = [source[i] for i in range(len(source))] if is_indexed else list(source)  # type: ignore[arg-type, call-overload]
            source = [item[0] for item in items], [item[1] for item in items]
        images, labels = source
        if len(images) and isinstance(images[0], Image.Image):
            first = images[0]
            shape = (1 if Image.getmodebase(first.mode) == "L" else 3, first.height, first.width)
            images = request.preparation_for(shape)(images)
        images, labels = _as_array(images), _as_array(labels)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise Error(
            "data must be a name, a path, a pair (images, labels) or a Dataset of pairs: "
            + first_line(error)
        ) from error
    images = channels_first(images, "the data")
    if images.dtype.kind == "f":
        images = check_images(images).clamp(0, 1).numpy()
    if isinstance(names, list | tuple) and labels.dtype.kind in "iu" and labels.max() < len(names):
        labels = np.array(names)[labels]
    return _from_arrays(images, labels, request, "the data")


def _as_array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        return np.stack([_as_array(value) for value in values])
    return np.asarray(values)


def _from_arrays(images: Array, labels: object, request: _Request, source: object) -> Data:
    check_size(images.shape, source)
    pixels = unit_scale(channels_first(images, source), source)
    indices, classes = index_labels(labels, source)
    require(
        len(indices) == len(pixels), f"{source} has {len(pixels)} images but {len(indices)} labels"
    )
    preparation = request.preparation_for(pixels.shape[1:])
    return Data(_prepare(pixels, preparation), torch.from_numpy(indices), classes, preparation)


def _prepare(pixels: Array, preparation: Preparation) -> torch.Tensor:
    """Only images that need to change pass through 8 bits; the others stay exact."""
    if pixels.shape[1:] != preparation.shape:
        return torch.from_numpy(preparation(map(_as_picture, pixels)))
    if preparation.digits and (is_light := (pixels >= 0.5).mean((1, 2, 3)) >= 0.5).any():
        pixels = pixels.copy()
        pixels[is_light] = preparation(map(_as_picture, pixels[is_light]))
    return torch.from_numpy(pixels)


def _as_picture(pixels: Array) -> Image.Image:
    levels = np.rint(pixels * 255).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
