"""`audit`: one honest figure for any classifier."""

import copy
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from preimage.attacks.approximations import Surrogate
from preimage.auditing.checks import near_chance, sanity
from preimage.auditing.effort import EFFORTS
from preimage.auditing.job import Job, Settings
from preimage.auditing.results import identity
from preimage.auditing.results.aggregate import aggregate
from preimage.auditing.results.evidence import Evidence
from preimage.auditing.results.report import Report
from preimage.auditing.shard import Shard, audit_shard
from preimage.auditing.time_estimate import announcement, estimate_seconds
from preimage.data.dataset import stratified_order
from preimage.errors import Error, require
from preimage.runtime import deadline
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.shards.result_store import ResultStore
from preimage.shards.runner import Runner, Where
from preimage.targets.calls import checked
from preimage.targets.function import Unavailable
from preimage.targets.kinds import open_target
from preimage.targets.model_state import all_seeded, frozen
from preimage.targets.target import OutOfQueries, normalisation
from preimage.threats import Threat

_BATCH_VALUES = 1_000_000
_POOL_VALUES, _MOST_POOL_IMAGES = 8_000_000, 500
_LARGEST_SHARD = 250


def audit(
    model: Any,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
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
        threat: Such as `"linf:8/255"` or `"l2:1.5"`, on pixels in [0, 1].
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
    x, y, threat = checked(x, y, threat)
    require(len(x), "there are no images to audit")
    require(files is None or len(files) == len(x), "files must name one file for each image")
    where, target = Where(workers, scheduler), copy.copy(open_target(model))
    target.name, target.names = name or target.name, list(map(str, classes or target.names))
    target.normalisation = normalisation(mean, std, x.shape[1])
    target.limit = (queries or math.inf) * len(x)
    notes = [*sanity.switched_off(target.module), *target.notes]
    # A cluster's workers may have a GPU that this machine lacks.
    here = None if device is None or scheduler else parse_device(device)
    batch_size = batch_size or max(1, min(250, _BATCH_VALUES // x[0].numel()))
    settings = Settings(
        seed=seed,
        effort=effort,
        draws=draws,
        batch_size=batch_size,
        shard_size=shard_size or min(_LARGEST_SHARD, max(32, 4 * batch_size)),
        certificates=certificates and target.proves(threat),
        surrogates=sorted(surrogates or {}),
        queries=queries,
        normalisation=[part.flatten().tolist() for part in target.normalisation or ()] or None,
    )
    with (
        deadline.within(budget or math.inf),
        torch.inference_mode(False),
        frozen(target.module, here if where.is_here else None) as target.module,
    ):
        home = (here if where.is_here else None) or target.device or x.device
        x, y = x.to("cpu", torch.promote_types(x.dtype, torch.float32)), y.cpu()
        # Every prefix of this order is a fair sample, and so is every shard.
        order = stratified_order(y, seed)
        pool = order[: min(_MOST_POOL_IMAGES, max(32, _POOL_VALUES // x[0].numel()))]
        job = Job(target, threat, settings, surrogates or {}, (x[pool], y[pool]), home)
        shards = list(order.tensor_split(math.ceil(len(x) / settings.shard_size)))
        evidence = Evidence(job, x, y, shards, notes)
        with deadline.suspended():
            _connect(job, int(y.max()) + 1)
        origin = identity.provenance(job, x, y)
        store = ResultStore(None)
        if folder is not None:
            store = identity.open_store(Path(folder), str(threat), origin, len(x), overwrite)
        try:
            if progress:
                with deadline.suspended():
                    print(announcement(estimate_seconds(job, shards), budget), file=sys.stderr)
            _run(evidence, store, where, device, progress)
        except deadline.OutOfTime:
            evidence.stopped_by = "the time budget"
        except KeyboardInterrupt:
            evidence.stopped_by = "Ctrl-C"
        except OutOfQueries:
            evidence.stopped_by = "the cap on queries"
        except Unavailable as failure:
            evidence.stopped_by = f"the model's failures ({failure})"
        report = aggregate(evidence, origin, files, target.queries)
    if folder is not None:
        report.save(folder)
    return report


def _connect(job: Job, classes: int) -> None:
    """Learn how the model is called, and whether it is random."""
    try:
        job.target.connect(job.pool, job.sample[1], classes, job.settings.batch_size)
        with all_seeded("randomness"):
            is_random = sanity.is_random(job.target, sanity.probe_points(job.pool[:4]))
    except OutOfQueries:
        raise Error("the cap on queries is too low even to try the model: raise it") from None
    except Unavailable as failure:
        raise Error(f"the model keeps failing: {failure}") from None
    job.draws = job.settings.draws if is_random else 1


def _run(
    evidence: Evidence,
    store: ResultStore,
    where: Where,
    device: str | torch.device | None,
    progress: bool,
) -> None:
    job, target, x, y = evidence.job, evidence.job.target, evidence.x, evidence.y
    with all_seeded("sanity"):
        points = sanity.probe_points(job.pool[:4])
        evidence.dependence = sanity.find_dependence(target, points, job.draws)
        evidence.cause = near_chance.find_cause(target, job.pool, job.sample[1].to(job.device))
    evidence.queries = target.queries
    names = [f"{number:06d}" for number in range(len(evidence.shards))]
    for name, index in zip(names, evidence.shards, strict=True):
        if result := store.get(name):
            is_same = identity.behaves_the_same(job, result, x[index])
            identity.refuse_if(
                not is_same, store.folder and store.folder.parent, "an audit with another model"
            )
    each = (target.limit - evidence.queries) / len(x)
    tasks = {
        name: partial(audit_shard, number=number, images=Shard(x, y, index), cap=each * len(index))
        for number, (name, index) in enumerate(zip(names, evidence.shards, strict=True))
    }
    if device and not where.is_here:
        job = replace(job, wanted_device=device)
    with Runner(job, store, where, progress) as runner:
        for name, result in runner.run("audit", tasks):
            evidence.add(int(name), result)
