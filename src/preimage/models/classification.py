"""`classify`: labels for image files and folders, each with its proof."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from preimage.data.sources.folders import Decoded, decode_each, images_in
from preimage.errors import Error
from preimage.inversion.classifier import InversionClassifier
from preimage.models.loader import as_model
from preimage.runtime.files import PathLike
from preimage.threats import Threat

_BATCH_SIZE = 512


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str | None = None
    runner_up: str | None = None
    loss: float | None = None
    norm: str | None = None
    radius: float | None = None
    """No change to the model's input of up to this size, in `norm`, alters the label."""
    unfamiliar: bool | None = None
    error: str | None = None
    """Why the file has no label."""


def classify(
    model: InversionClassifier | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    norm: str | None = None,
    prove: bool = True,
) -> list[Prediction]:
    """Label image files, and the images below folders, in order.

    A file that cannot be read has an `error` in place of a label. `norm` defaults to the one that
    the model was trained for.
    """
    return list(classify_each(model, paths, norm=norm, prove=prove))


def classify_each(
    model: InversionClassifier | PathLike,
    paths: PathLike | Iterable[PathLike],
    *,
    norm: str | None = None,
    prove: bool = True,
) -> Iterator[Prediction]:
    """`classify`, one prediction at a time, in constant memory."""
    model = as_model(model)
    norm = Threat.kind(norm or Threat.parse(model.record.get("threat") or "l2:0").norm).norm
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    decoded = decode_each(_files(os.fspath(path) for path in given), model.preparation)
    while batch := list(islice(decoded, _BATCH_SIZE)):
        yield from _predict(model, batch, norm if prove and model.has_proofs else None)


def _files(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        found = images_in(path) if os.path.isdir(path) else iter(())
        # A folder without images stands for itself, and is reported like an unreadable file.
        yield next(found, path)
        yield from found


def _predict(
    model: InversionClassifier, batch: list[Decoded], norm: str | None
) -> Iterator[Prediction]:
    readable = (levels for _, levels in batch if not isinstance(levels, Error))
    x = torch.from_numpy(model.preparation.stack(readable))
    scores = model.leading(x, 2)
    radii = model.radius(x, norm).tolist() if norm else [None] * len(x)
    best, first = scores.max(1)
    second = scores.scatter(1, first[:, None], -torch.inf).argmax(1)
    columns = (first, second, -best, model.is_unfamiliar(x, scores))
    rows = zip(*(column.tolist() for column in columns), radii, strict=True)
    for path, levels in batch:
        if isinstance(levels, Error):
            yield Prediction(
                path, error=f"{path} holds no images" if os.path.isdir(path) else str(levels)
            )
            continue
        winner, runner_up, loss, unfamiliar, radius = next(rows)
        names = model.classes[winner], model.classes[runner_up]
        yield Prediction(path, *names, loss, norm, radius, unfamiliar)
