"""`read`: labelled images from any source, prepared for training or for a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from preimage.data.class_names import index_labels, match_classes
from preimage.data.dataset import Data, sample_indices
from preimage.data.limits import check_size
from preimage.data.pictures import batches
from preimage.data.pictures.depth import FULL_DEPTH_ABOVE, bits_for
from preimage.data.pictures.preparation import Picture, Preparation
from preimage.data.sources import idx
from preimage.data.sources.arrays import (
    Array,
    LabelledImages,
    channels_first,
    unflattened,
    unit_scale,
)
from preimage.data.sources.memory import read_memory
from preimage.data.sources.named import NAMED_SETS, fetch
from preimage.data.sources.numpy_files import read_npy
from preimage.data.sources.paths import read_path
from preimage.data.sources.splits import SPLIT_NAMES, choose
from preimage.errors import Error, first_line, require


class Like(Protocol):
    """A model, or other data: whatever says how to prepare images and order classes."""

    @property
    def classes(self) -> Sequence[str]: ...
    @property
    def preparation(self) -> Preparation | None: ...


@dataclass(frozen=True)
class Template:
    """A `Like` for a model that lacks those attributes."""

    classes: Sequence[str]
    preparation: Preparation | None = None


@dataclass(frozen=True)
class _Request:
    split: str
    is_training: bool
    preparation: Preparation | None
    size: tuple[int, int] | None
    digits: bool
    reduce: bool
    crop: bool
    bits: int | None
    limit: int | None
    seed: int

    def preparation_for(self, shape: Sequence[int]) -> Preparation:
        channels, height, width = shape
        size = self.size or (None if self.reduce else (height, width))
        suited = Preparation.suited_to((channels, height, width), size, self.digits)
        if self.crop:
            suited = Preparation(suited.shape, suited.digits, resize=min(suited.shape[1:]))
        return replace(self.preparation or suited, bits=self.bits)


def read(
    source: Any,
    split: str | None = None,
    *,
    like: Like | None = None,
    size: tuple[int, int] | None = None,
    digits: bool = False,
    reduce: bool = True,
    crop: bool = False,
    bits: int | None = None,
    limit: int | None = None,
    seed: int = 0,
) -> Data:
    """Read labelled images.

    Args:
        source: `"mnist"` or `"fashion-mnist"`; a folder with a subfolder for each class; IDX,
            `.npz`, `.npy` or CSV files; a pair `(images, labels)`; or a torch `Dataset` or
            `DataLoader` of such pairs.
        split: The part of a source that has several. By default `train`, or with `like`, `test`.
        like: A model, whose preparation and class order are used in place of the next four.
        size: The height and width to resize to.
        digits: Correct the ink and centre it, as for MNIST.
        reduce: Make large photos small enough to train on.
        crop: Keep the aspect ratio and crop the centre, in 8 bits, as ImageNet models expect.
        bits: How many bits 16-bit images use, if neither they nor `like` say. Without `like`, it
            is taken from the largest value in the whole set.
        limit: Load only a sample of this many images, with each class in proportion.
        seed: Seeds the sample.

    Returns:
        The prepared images with their labels, class names and files.

    Raises:
        Error: The source is missing, damaged, ambiguous or past a limit, or has a class that
            `like` lacks.
    """
    split = split or ("train" if like is None else "test")
    require(split in SPLIT_NAMES, f"unknown split {split!r}: use train, val or test")
    preparation = None if like is None else like.preparation
    if bits is None and preparation:
        bits = preparation.bits
    require(bits in (None, *range(1, 33)), f"bits must be from 1 to 32, not {bits}")
    request = _Request(
        SPLIT_NAMES[split], like is None, preparation, size, digits, reduce, crop, bits, limit, seed
    )
    if isinstance(source, Data):
        data = _prepare_again(source.sample(limit, seed), request)
    elif isinstance(source, str) and source in NAMED_SETS:
        data = _read_named(source, request)
    elif isinstance(source, str | os.PathLike):
        data = _load(read_path(Path(source).expanduser(), request.split, bool(limit)), request)
    elif isinstance(source, tuple | list) and [_is_path(part) for part in source] == [True] * 2:
        data = _load(read_npy(*(Path(part).expanduser() for part in source)), request)
    else:
        data = _read_memory(source, request)
    if like is None or tuple(like.classes) in ((), data.classes):
        return data
    present, labels = data.labels.unique(return_inverse=True)
    places = match_classes([data.classes[index] for index in present], like.classes)
    labels = torch.tensor(places, dtype=torch.long)[labels]
    return replace(data, labels=labels, classes=tuple(like.classes))


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _prepare_again(data: Data, request: _Request) -> Data:
    if not (request.preparation or request.size or request.digits):
        return data
    if not (request.preparation or request.bits):
        request = replace(request, bits=data.preparation.bits)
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
    split = choose([("train", "train"), ("test", "test")], request.split, name)
    named = NAMED_SETS[name]
    source = replace(idx.read_idx(*fetch(name, split)), classes=named.classes)
    as_stored = replace(request, preparation=None, size=None, digits=False, crop=False)
    data = _load(source, as_stored)
    preparation = replace(data.preparation, digits=named.digits)
    return _prepare_again(replace(data, preparation=preparation), request)


def _read_memory(source: Any, request: _Request) -> Data:
    try:
        return _load(read_memory(source, bool(request.limit)), request)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise Error(
            "data must be a name, a path, a pair (images, labels), or a Dataset or DataLoader of "
            f"pairs: {first_line(error)}"
        ) from error


def _load(source: LabelledImages, request: _Request) -> Data:
    """Sampling comes first, which spares loading the rest."""
    require(source.count, f"{source.name} holds no images")
    indices, classes = index_labels(source.labels, source.name, source.classes)
    require(
        len(indices) == source.count,
        f"{source.name} has {source.count} images but {len(indices)} labels",
    )
    check_size((min(source.count, request.limit or source.count),), source.name)
    labels = torch.from_numpy(indices)
    chosen = sample_indices(labels, request.limit, request.seed)
    taken = source.take(chosen.numpy())
    if isinstance(taken, list):
        images, preparation = _from_pictures(taken, source, request)
    else:
        images, preparation = _from_array(taken, source, request)
    names = tuple(map(str, taken)) if _is_path(taken[0]) else None
    return Data(images, labels[chosen], classes, preparation, names)


def _from_pictures(
    pictures: list[Picture], source: LabelledImages, request: _Request
) -> tuple[torch.Tensor, Preparation]:
    known = request.preparation
    preparation = request.preparation_for(known.shape if known else batches.typical_shape(pictures))
    check_size((len(pictures), *preparation.shape), source.name)
    images = np.empty((len(pictures), *preparation.shape), np.float32)
    for row, prepared in enumerate(batches.prepare_each(pictures, preparation)):
        # The whole set decides, so that a dark image is read like the others.
        least = 0 if request.is_training else FULL_DEPTH_ABOVE
        if prepared.bound.is_depth_assumed and (peak := source.peak()) > least:
            return _from_pictures(pictures, source, replace(request, bits=bits_for(peak)))
        if isinstance(prepared.pixels, Error):
            raise prepared.pixels
        images[row] = prepared.pixels
    return torch.from_numpy(images), preparation


def _from_array(
    images: Array, source: LabelledImages, request: _Request
) -> tuple[torch.Tensor, Preparation]:
    name, known = source.name, request.preparation
    require(images.dtype.kind in "buif", f"the pixels of {name} are {images.dtype}, not numbers")
    if images.ndim == 2:
        images = unflattened(images, request.size or (known.shape[1:] if known else None), name)
    pixels, bits = unit_scale(
        channels_first(images, name), source, request.bits, request.is_training
    )
    preparation = replace(request, bits=bits).preparation_for(pixels.shape[1:])
    return _prepare(pixels, preparation), preparation


def _prepare(pixels: Array, preparation: Preparation) -> torch.Tensor:
    """Images that already have the model's form stay exactly as they are."""
    if pixels.shape[1:] != preparation.shape:
        check_size((len(pixels), *preparation.shape), "the resized data")
        return torch.from_numpy(preparation.stack(map(preparation.refitted, pixels)))
    if preparation.digits and (is_light := (pixels >= 0.5).mean((1, 2, 3)) >= 0.5).any():
        pixels = pixels.copy()
        pixels[is_light] = preparation.stack(map(preparation.refitted, pixels[is_light]))
    return torch.from_numpy(pixels)
