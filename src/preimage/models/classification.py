"""`classify`: labels for image files and folders, each with its proof."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch

from preimage.data.pictures.batches import Prepared, prepare_each
from preimage.data.sources.folders import entries, images_in
from preimage.errors import Error, require
from preimage.inversion.classifier import InversionClassifier
from preimage.models.loader import as_model
from preimage.runtime.files import PathLike
from preimage.threats import Threat

_BATCH_SIZE, _BATCH_VALUES = 512, 2_000_000


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str | None = None
    runner_up: str | None = None
    loss: float | None = None
    norm: str | None = None
    radius: float | None = None
    """No change to the file's pixels of up to this size, in `norm`, gives another label.
    None if its preparation has a step without a bound."""
    unfamiliar: bool | None = None
    error: str | None = None
    """Why the file has no label."""
    prepared_radius: float | None = None
    """The same for the prepared image that the model saw. It says nothing about the file."""
    confidence: float | None = None
    """How sure the radii are: 1.0 for an exact proof."""


def classify(
    model: InversionClassifier | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    norm: str | None = None,
    prove: bool = True,
    bits: int | None = None,
) -> list[Prediction]:
    """Label image files, and the images below folders.

    Args:
        model: A model, its bundled name or its file.
        paths: One file or folder, or several.
        norm: Of the proved radius. By default, the one that the model was trained for.
        prove: Find each file's proved radius, which takes most of the time.
        bits: How many bits 16-bit files use, if neither they nor the model say.

    Returns:
        A prediction for each file, in order. One that cannot be read has an `error` for a label.

    Raises:
        Error: The model cannot be loaded, or the norm is not one that it has proofs in.
    """
    return list(classify_each(model, paths, norm=norm, prove=prove, bits=bits))


def classify_each(
    model: InversionClassifier | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    norm: str | None = None,
    prove: bool = True,
    bits: int | None = None,
) -> Iterator[Prediction]:
    """`classify`, with its arguments and errors, as a stream in constant memory."""
    model = as_model(model)
    kind = Threat.kind(norm) if norm else type(Threat.parse(model.record.get("threat") or "l2:0"))
    if norm and prove and model.has_proofs:
        require(model.proves(kind.norm), f"this model has no proof for {kind.norm}")
    prove = prove and model.proves(kind.norm)
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = _files(os.fspath(path) for path in given)
    preparation = model.preparation if bits is None else replace(model.preparation, bits=bits)
    prepared = prepare_each(files, preparation, kind.order if prove else None)
    size = min(_BATCH_SIZE, max(1, _BATCH_VALUES // math.prod(preparation.shape)))
    while batch := list(islice(prepared, size)):
        yield from _predict(model, batch, kind.norm if prove else None)


def _files(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        found = images_in(path) if os.path.isdir(path) else iter(())
        # A folder without images stands for itself, and is reported like an unreadable file.
        yield next(found, path)
        yield from found


def _predict(
    model: InversionClassifier, batch: list[Prepared], norm: str | None
) -> Iterator[Prediction]:
    readable = (pixels for _, pixels, _ in batch if not isinstance(pixels, Error))
    x = torch.from_numpy(model.preparation.stack(readable))
    scores = model.leading(x, 2)
    best, first = scores.max(1)
    radii = (
        model.certificate(x, norm, first).about(first).radii.tolist() if norm else [None] * len(x)
    )
    second = scores.scatter(1, first[:, None], -torch.inf).argmax(1)
    columns = (first, second, -best, model.is_unfamiliar(x, scores))
    rows = zip(*(column.tolist() for column in columns), radii, strict=True)
    for picture, pixels, bound in batch:
        path = str(picture)
        if isinstance(pixels, Error):
            yield Prediction(
                path, error=_folder_fault(path) if os.path.isdir(path) else str(pixels)
            )
            continue
        winner, runner_up, loss, unfamiliar, prepared_radius = next(rows)
        names = model.classes[winner], model.classes[runner_up]
        radius = None if prepared_radius is None else bound.radius(prepared_radius)
        proof = prepared_radius, model.confidence if norm else None
        yield Prediction(path, *names, loss, norm, radius, unfamiliar, None, *proof)


def _folder_fault(path: str) -> str:
    try:
        entries(path)
    except Error as error:
        return str(error)
    return f"{path} holds no images"
