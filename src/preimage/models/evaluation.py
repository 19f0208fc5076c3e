"""`evaluate`: accuracy and proofs on labelled images. It runs no attack."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from preimage.data.reader import read
from preimage.errors import Error, require
from preimage.inversion.classifier import InversionClassifier
from preimage.models.loader import as_model
from preimage.runtime.files import PathLike
from preimage.runtime.progress import track
from preimage.threats import Threat

_BATCH_SIZE, _BATCH_VALUES = 1000, 3_100_000
_CURVE_POINTS = 101


@dataclass(frozen=True, eq=False)
class Evaluation:
    images: int
    accuracy: float
    threat: str | None
    certified_accuracy: float | None
    """The share that is right and proved safe within `threat`; None without a proof."""
    confidence: float | None
    """Of each proof behind `certified_accuracy`: 1 for an exact one."""
    unfamiliar: float
    """The share that the model calls unfamiliar."""
    classes: list[str]
    confusion: Tensor = field(repr=False)
    """`[true class, predicted class]` counts."""
    scores: Tensor = field(repr=False)
    predictions: Tensor = field(repr=False)
    curve: list[tuple[float, float]] | None = field(repr=False)
    """Proved accuracy at each radius, if it was asked for."""

    def summary(self) -> dict[str, Any]:
        """The figures, ready for JSON."""
        names = (
            "images accuracy threat certified_accuracy confidence unfamiliar classes curve".split()
        )
        return {
            **{name: getattr(self, name) for name in names},
            "confusion": self.confusion.tolist(),
        }

    def plot(self, path: PathLike) -> None:
        """Draw proved accuracy against the radius."""
        from preimage.reports.curves import accuracy_figure
        from preimage.reports.figures import save_figure

        if self.curve is None or self.threat is None:
            raise Error("there is no curve to plot: call evaluate with curve=True")
        threat = Threat.parse(self.threat)
        sure = "a lower bound" if self.confidence == 1 else f"confidence {self.confidence}"
        lines = {f"proved ({sure})": self.curve}
        save_figure(accuracy_figure(lines, threat.norm, threat.radius, self.images), path)


def evaluate(
    model: InversionClassifier | PathLike,
    data: Any,
    threat: str | Threat | None = None,
    *,
    curve: bool = False,
    progress: bool = False,
) -> Evaluation:
    """Measure a model's accuracy, and its certified accuracy where it has a proof.

    Args:
        model: A model, its file or a bundled name.
        data: Anything that `read` takes.
        threat: By default, the one that the model was trained for.
        curve: Whether to find each image's proved radius too, for `Evaluation.plot`.
        progress: Whether to show a progress bar.

    Returns:
        The figures, with each image's scores and prediction.

    Raises:
        Error: The model, data or threat is not valid, or a `curve` cannot be proved.
    """
    model = as_model(model)
    named = threat or model.record.get("threat")
    parsed = Threat.parse(named) if named else None
    provable = parsed if parsed and model.proves(parsed) else None
    require(provable or not curve, f"this model has no proved radii to plot for {named}")
    data = read(data, like=model)
    require(len(data), "there are no images to evaluate")

    scores, certified, radii = [], [], []
    with torch.no_grad():
        size = max(1, _BATCH_VALUES // max(data.images[0].numel(), _BATCH_VALUES // _BATCH_SIZE))
        for x in track(data.images.split(size), "evaluate", show=progress):
            scores.append(model(x).cpu())
            answers = scores[-1].argmax(1)
            if provable:
                proof = model.certificate(x, provable, answers).about(answers)
                certified.append(proof.proved.cpu())
            if provable and curve:
                radii.append(
                    model.certificate(x, provable.norm, answers).about(answers).radii.cpu()
                )
    all_scores = torch.cat(scores)
    predictions = all_scores.argmax(1)
    labels, count = data.labels.cpu(), len(model.classes)
    is_right, pairs = predictions == labels, labels * count + predictions
    return Evaluation(
        images=len(data),
        accuracy=_share(is_right),
        threat=str(parsed) if parsed else None,
        certified_accuracy=_share(is_right & torch.cat(certified)) if provable else None,
        confidence=model.confidence if provable else None,
        unfamiliar=_share(model.is_unfamiliar(data.images.cpu(), all_scores)),
        classes=list(model.classes),
        confusion=pairs.bincount(minlength=count * count).view(count, count),
        scores=all_scores,
        predictions=predictions,
        curve=_curve(torch.cat(radii).where(is_right, -1), provable)
        if radii and provable
        else None,
    )


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)


def _curve(radii: Tensor, threat: Threat) -> list[tuple[float, float]]:
    if threat.is_sparse:
        return [(float(count), _share(radii >= count)) for count in range(int(radii.max()) + 2)]
    steps = torch.linspace(0, 1.02 * max(float(radii.max()), 1e-3), _CURVE_POINTS).tolist()
    return [(radius, _share(radii > radius)) for radius in steps]
