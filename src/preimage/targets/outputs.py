"""Reading class scores from whatever a model returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from preimage.errors import Error, require

# Outputs whose accuracies are this close explain the labels equally well.
_SAME_ACCURACY = 0.2


def parts_of(output: Any) -> list[Any]:
    """The arrays in an output, in order; only the `logits`, if it names them."""
    output = output.get("logits", output) if isinstance(output, Mapping) else output
    output = getattr(output, "logits", output)
    output = list(output.values()) if isinstance(output, Mapping) else output
    is_nested = isinstance(output, tuple | list) and any(
        isinstance(part, Tensor | np.ndarray | Mapping) for part in output
    )
    return [leaf for part in output for leaf in parts_of(part)] if is_nested else [output]


def _as_rows(part: Any, count: int, names: Sequence[str]) -> Tensor | None:
    """`[count, K]`, or None if `part` is no row of numbers for each image."""
    if not isinstance(part, Tensor):
        try:
            array = np.array(part)
            if array.dtype.kind in "UO" and part is not None:
                place = {name: index for index, name in enumerate(names)}
                array = np.array([place.get(str(label), -1) for label in array.flat])
            part = torch.from_numpy(array)
        except (TypeError, ValueError):
            return None
    part = part.dequantize() if part.is_quantized else part
    # A batch of one may have been squeezed away, and a pooling layer leaves sides of 1.
    if count > 1 and (not part.dim() or len(part) != count):
        return None
    is_row = sum(side > 1 for side in part.shape[count > 1 :]) <= 1
    return part.reshape(count, -1) if is_row and part.numel() else None


@dataclass(frozen=True)
class Readout:
    """Where the scores are in a model's output, and in which form."""

    part: int
    form: str
    """`scores`, one `logit`, one `probability` or `labels`."""
    classes: int
    names: Sequence[str] = ()

    def __call__(self, output: Any, count: int) -> Tensor:
        """`[count, classes]`. Labels get one more column, for every unknown label."""
        parts = parts_of(output)
        rows = _as_rows(parts[self.part], count, self.names) if self.part < len(parts) else None
        if rows is None or rows.shape[1] != (self.classes if self.form == "scores" else 1):
            raise Error(f"the model's output changed its shape on a batch of {count} images")
        if self.form == "labels":
            is_known = (rows >= 0) & (rows < self.classes)
            labels = rows.long().where(is_known, self.classes)[:, 0]
            return functional.one_hot(labels, self.classes + 1).float()
        rows = rows if rows.dtype == torch.float64 else rows.float()
        if self.form == "scores":
            return rows
        return torch.cat([1 - rows if self.form == "probability" else -rows, rows], 1)


def readouts(
    output: Any, count: int, classes: int, least: int, names: Sequence[str]
) -> list[Readout]:
    """Each way to read `output` that gives `least` classes or more. Bare labels come last, and are
    taken to have `classes`.
    """
    found = []
    for index, part in enumerate(parts_of(output)):
        if (rows := _as_rows(part, count, names)) is None:
            continue
        known = rows[~rows.isnan()]
        if rows.shape[1] > 1:
            found.append(Readout(index, "scores", rows.shape[1]))
        elif not rows.is_floating_point() or (classes > 2 and (known == known.round()).all()):
            found.append(Readout(index, "labels", max(classes, len(names), 2), names))
        else:
            is_share = bool(((known >= 0) & (known <= 1)).all())
            found.append(Readout(index, "probability" if is_share else "logit", 2))
    shapes = [list(p.shape) if hasattr(p, "shape") else type(p).__name__ for p in parts_of(output)]
    require(
        found, f"the model must return scores [N, classes] or labels [N]; for N = {count}: {shapes}"
    )
    most = max(readout.classes for readout in found)
    require(
        most >= least,
        f"the labels run up to {least - 1}, but the model's classes are 0 to {most - 1}",
    )
    return sorted((r for r in found if r.classes >= least), key=lambda r: r.form == "labels")


def choose(options: list[Readout], answers: Tensor, y: Tensor, classes: int) -> Readout:
    """The option whose `answers [options, M]` explain `y`, the labels of the first images."""
    accuracy = (answers[:, : len(y)] == y).float().mean(1)
    good = (accuracy >= accuracy.max() - _SAME_ACCURACY).nonzero()[:, 0].tolist()
    good = [index for index in good if options[index].classes == classes] or good
    rivals = [index for index in good if (answers[index] != answers[good[0]]).any()]
    require(
        not rivals,
        f"outputs {[options[index].part for index in (good[0], *rivals)]} of the model could each "
        "be its scores, and they disagree: return only the one that decides",
    )
    return options[good[0]]
