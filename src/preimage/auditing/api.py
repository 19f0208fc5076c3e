"""`audit`: one honest figure for any classifier."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from preimage.attacks.approximations import Surrogate
from preimage.auditing.checks import sanity
from preimage.auditing.effort import EFFORTS
from preimage.auditing.job import Job, Settings
from preimage.auditing.results import identity
from preimage.auditing.results.report import Report
from preimage.auditing.results.storage import part_folder
from preimage.auditing.results.union import union
from preimage.auditing.run import CTRL_C, Run
from preimage.data.dataset import stratified_order
from preimage.data.validation import as_tensor, check_labels
from preimage.errors import require
from preimage.runtime import deadline
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.shards.runner import Where
from preimage.targets.calls import checked
from preimage.targets.criterion import targeted
from preimage.targets.kinds import open_target
from preimage.targets.model_state import frozen
from preimage.targets.target import normalisation
from preimage.threats import Threat

_BATCH_VALUES = 1_000_000
_POOL_VALUES, _MOST_POOL_IMAGES = 8_000_000, 500
_LARGEST_SHARD = 250


def audit(
    model: Any,
    x: Tensor,
    y: Tensor,
    threat: str | Threat | Sequence[str | Threat],
    *,
    target: int | Sequence[int] | Tensor | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    queries: int | None = None,
    seed: int = 0,
    draws: int = 32,
    surrogates: Mapping[str, Surrogate | str] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    effort: str = "standard",
    certificates: bool = True,
    classes: Sequence[str] | None = None,
    name: str | None = None,
    files: Sequence[str] | None = None,
    folder: PathLike | None = None,
    overwrite: bool = False,
    budget: float | None = None,
    shard_size: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Report:
    """Attack a classifier, get round any gradient masking, and report the accuracy that is left.

    Args:
        model: A torch module, which comes back as it was; the path of an ONNX file; `hf:NAME` or
            such a model's folder; or a function from NumPy images to scores or labels.
        x: Images `[N, C, H, W]` in [0, 1], or bytes.
        y: Their class indices `[N]`, or one-hot rows.
        threat: Such as `"linf:8/255"` or `"l2:1.5"`, on pixels in [0, 1]. With a list of them,
            an image must survive all. A norm alone, as in `"l2"`, finds each image's least change.
        target: The class that the attacks must reach, or one for each image. Images of that class
            are left out.
        mean: Subtracted from the pixels before the model gets them; one, or one for each channel.
        std: What they are then divided by.
        queries: A hard cap on the images sent to the model, as a mean for each image of `x`.
        seed: Seeds every random choice.
        draws: How often a random model is run to judge one image.
        surrogates: For the path of a submodule, a function that replaces it in the backward pass,
            or `"identity"`.
        batch_size: The most images that the model gets at once.
        device: By default, the model's own.
        effort: `quick`, `standard` or `thorough`.
        certificates: False ignores the model's proofs.
        classes: The names of the model's classes, in the order of its scores.
        name: What the report calls the model.
        files: The file that each image came from, for the report.
        folder: Receives each finished shard and then the report; the same call goes on from there.
        overwrite: Start over, though `folder` holds another audit.
        budget: After that many seconds, as at Ctrl-C, the report is partial.
        shard_size: The images that are attacked together and saved at once.
        workers: Start that many processes for the shards.
        scheduler: Send the shards to this dask.distributed cluster.
        progress: Print an estimate of the time, and then progress, to standard error.

    Returns:
        The report. Its `robust_accuracy` is an upper bound, to be trusted if it is `complete`.

    Raises:
        Error: An argument is bad, the model fails on the images, or `folder` holds other results.
        BrokenCertificate: An attack changed a label that the model had certified.
    """
    require(effort in EFFORTS, f"unknown effort {effort!r}: use {', '.join(EFFORTS)}")
    require(draws >= 2, "draws must be 2 or more")
    sizes = {
        "batch_size": batch_size,
        "shard_size": shard_size,
        "budget": budget,
        "queries": queries,
    }
    for option, value in sizes.items():
        require(value is None or value > 0, f"{option} must be above 0")
    threats = parse_threats(threat)
    x, y, _ = checked(x, y, threats[0][0])
    require(len(x), "there are no images to audit")
    require(files is None or len(files) == len(x), "files must name one file for each image")
    x_device, x, y = x.device, x.to("cpu", torch.promote_types(x.dtype, torch.float32)), y.cpu()
    aims = None if target is None else _aims(target, len(x))
    goals, is_audited = (y, y >= 0) if aims is None else (targeted(aims), aims != y)
    require(is_audited.any(), "every image is of its target class already")
    where, subject = Where(workers, scheduler), copy.copy(open_target(model))
    subject.name, subject.names = name or subject.name, list(map(str, classes or subject.names))
    subject.normalisation = normalisation(mean, std, x.shape[1])
    notes = [*sanity.switched_off(subject.module), *subject.notes]
    # A cluster's workers may have a GPU that this machine lacks.
    here = None if device is None or scheduler else parse_device(device)
    here = here if where.is_here else None
    batch_size = batch_size or max(1, min(250, _BATCH_VALUES // x[0].numel()))
    settings = Settings(
        seed=seed,
        effort=effort,
        draws=draws,
        batch_size=batch_size,
        shard_size=shard_size or min(_LARGEST_SHARD, max(32, 4 * batch_size)),
        certificates=certificates,
        surrogates=sorted(surrogates or {}),
        queries=queries,
        normalisation=[part.flatten().tolist() for part in subject.normalisation or ()] or None,
        target=None if aims is None else (aims if aims.unique().numel() > 1 else aims[0]).tolist(),
    )
    order = stratified_order(y, seed)
    pool = order[: min(_MOST_POOL_IMAGES, max(32, _POOL_VALUES // x[0].numel()))]
    run = Run(x, y, goals, order, is_audited, notes, files, where, device, overwrite, progress)
    place, reports = None if folder is None else Path(folder), list[Report]()
    if place and len(threats) > 1:
        identity.open_union(place, ", ".join(str(t) for t, _ in threats), len(x), overwrite)
    with (
        deadline.within(budget or math.inf),
        torch.inference_mode(False),
        frozen(subject.module, here) as subject.module,
    ):
        home, cap = here or subject.device or x_device, (queries or math.inf) * len(x)
        for turns, (one, has_radius) in zip(range(len(threats), 0, -1), threats, strict=True):
            subject.queries, subject.limit = 0, cap / turns
            has_proofs = subject.proves(one) and (has_radius or hasattr(subject.module, "radius"))
            own = replace(settings, certificates=certificates and has_proofs)
            job = Job(subject, one, has_radius, own, surrogates or {}, (x[pool], goals[pool]), home)
            is_stopped = any(report.stopped_by == CTRL_C for report in reports)
            # Only images that finish under every threat count, so each gets its share of the time.
            with deadline.within(0 if is_stopped else deadline.seconds_left() / turns):
                part = part_folder(place, str(one)) if place and len(threats) > 1 else place
                report = run.audit(job, part)
            reports.append(replace(report, stopped_by=CTRL_C) if is_stopped else report)
            cap -= report.queries or 0
    report = union(reports) if len(reports) > 1 else reports[0]
    if place:
        report.save(place)
    return report


def parse_threats(given: str | Threat | Sequence[str | Threat]) -> list[tuple[Threat, bool]]:
    """Each different threat, and whether it has a radius."""
    if isinstance(given, str) and ":" not in given:
        kind = Threat.kind(given)
        require(not kind.is_spatial, f"{kind.norm} needs a radius, as in rotate:30 or shift:3")
        return [(kind(0), False)]
    several = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
    require(several, "name a threat, such as linf:8/255 or l2:1.5")
    if len(several) == 1 and several is given:
        return parse_threats(several[0])
    return [(threat, True) for threat in dict.fromkeys(map(Threat.parse, several))]


def _aims(target: int | Sequence[int] | Tensor, count: int) -> Tensor:
    classes = as_tensor(target, "target").cpu()
    require(
        classes.dim() == 0 or len(classes) == count, "target must be a class, or one for each image"
    )
    return check_labels(classes if classes.dim() else classes.repeat(count), count)
