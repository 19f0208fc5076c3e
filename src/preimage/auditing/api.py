"""`audit`: one honest figure for any PyTorch classifier."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from preimage.attacks.approximations import Surrogate
from preimage.auditing.auditor import Auditor, Settings
from preimage.auditing.checks.sanity import count_classes, switched_off
from preimage.auditing.checks.self_test import NOT_NEEDED
from preimage.auditing.checks.signs import Check
from preimage.auditing.effort import EFFORTS
from preimage.auditing.results.aggregate import Evidence, aggregate
from preimage.auditing.results.identity import behaviour, open_store, provenance
from preimage.auditing.results.report import Report
from preimage.auditing.time_estimate import estimate
from preimage.data.dataset import stratified_order
from preimage.errors import require
from preimage.protocols import Certifies
from preimage.runtime import deadline
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.shards.result_store import ResultStore
from preimage.shards.runner import Runner, Where
from preimage.targets.calls import checked
from preimage.targets.model_state import borrowed, input_like
from preimage.threats import Threat

_BATCH_VALUES = 1_000_000
_POOL_VALUES, _MOST_POOL_IMAGES = 8_000_000, 500
_SMALLEST_SHARD, _LARGEST_SHARD = 64, 250


def audit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: str | Threat,
    *,
    seed: int = 0,
    draws: int = 32,
    surrogates: Mapping[str, Surrogate | str] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    effort: str = "standard",
    certificates: bool = True,
    classes: Sequence[str] | None = None,
    folder: PathLike | None = None,
    overwrite: bool = False,
    budget: float | None = None,
    shard_size: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Report:
    """Attack `model` on images `x [N, C, H, W]` in [0, 1] with labels `y [N]`, within `threat`.

    `draws` is how often a random model is run to judge one image. `surrogates` maps the path of a
    submodule to a function that replaces it in the backward pass, or to `"identity"`. `effort` is
    `quick`, `standard` or `thorough`. `certificates=False` ignores the model's proofs. `device`
    defaults to the model's own. The model comes back as it was.

    `folder` receives each finished shard and then the report; the same call goes on from there.
    After `budget` seconds, or at Ctrl-C, the report is partial. `workers` starts that many
    processes for the shards, and `scheduler` sends them to a dask.distributed cluster.
    """
    require(
        isinstance(model, nn.Module),
        f"the model must be a torch.nn.Module, not {type(model).__name__}",
    )
    require(effort in EFFORTS, f"unknown effort {effort!r}: use {', '.join(EFFORTS)}")
    require(draws >= 2, "draws must be 2 or more")
    for name, value in [("batch_size", batch_size), ("shard_size", shard_size), ("budget", budget)]:
        require(value is None or value > 0, f"{name} must be above 0")
    x, y, threat = checked(x, y, threat)
    require(len(x), "there are no images to audit")
    where, notes = Where(workers, scheduler), switched_off(model)
    # A cluster's workers may have a GPU that this machine lacks.
    here = None if device is None or scheduler else parse_device(device)
    batch_size = batch_size or max(1, min(250, _BATCH_VALUES // x[0].numel()))
    usual_shard = min(max(_SMALLEST_SHARD, math.ceil(len(x) / 4)), _LARGEST_SHARD, 4 * batch_size)
    can_prove = isinstance(model, Certifies) and getattr(model, "has_proofs", True)
    settings = Settings(
        seed=seed,
        effort=effort,
        draws=draws,
        batch_size=batch_size,
        shard_size=shard_size or usual_shard,
        certificates=bool(certificates and can_prove),
        surrogates=sorted(surrogates or {}),
    )

    with (
        deadline.within(budget or math.inf),
        torch.inference_mode(False),
        borrowed(model, here if where.is_here else None) as model,
    ):
        like = input_like(model, x, here if where.is_here else None)
        x, y = x.cpu(), y.cpu()
        # Every prefix of this order is a fair sample, and so is every shard.
        order = stratified_order(y, seed)
        pool = order[: min(_MOST_POOL_IMAGES, max(32, _POOL_VALUES // x[0].numel()))]
        with deadline.suspended():
            count = count_classes(model, x[pool[:2]].to(like), y)
            origin, store = provenance(model, x, y, asdict(settings)), ResultStore(None)
            if folder is not None:
                scores = behaviour(model, x[pool[:3]], threat, like)
                store = open_store(Path(folder), threat, origin, scores, overwrite)
            if progress:
                sample = x[pool[:batch_size]].to(like)
                print(estimate(model, sample, len(x), EFFORTS[effort], budget), file=sys.stderr)

        evidence = Evidence(threat, settings, count, _split(order, settings), notes)
        move_to = None if where.is_here else device
        auditor = Auditor(
            model,
            threat,
            settings,
            surrogates or {},
            (x[pool].to(like), y[pool]),
            move_to,
        )
        with Runner(auditor, store, where, progress) as runner:
            _gather(runner, evidence, x, y)
        report = aggregate(evidence, x, y, classes or getattr(model, "classes", None), origin)
    if folder is not None:
        report.save(folder)
    return report


def _split(order: Tensor, settings: Settings) -> list[Tensor]:
    """The first shard, which also bears the checks, and then shards of nearly equal size."""
    first = EFFORTS[settings.effort].sample if settings.batch_size >= 32 else 8
    first = min(first, settings.shard_size)
    count = math.ceil(len(order[first:]) / settings.shard_size)
    return [order[:first], *(order[first:].tensor_split(count) if count else ())]


def _gather(runner: Runner, evidence: Evidence, x: Tensor, y: Tensor) -> None:
    tasks = {
        f"{number:06d}": partial(
            Auditor.shard, number=number, x=x[index], y=y[index], index=index.clone()
        )
        for number, index in enumerate(evidence.shards)
    }
    try:
        for name, result in runner.run("audit", tasks):
            evidence.results[int(name)] = result
        is_claimed = (evidence.column("robust") >= 0.5) & ~evidence.column("proved")
        claimed = evidence.finished[is_claimed][: EFFORTS[evidence.settings.effort].plants]
        if len(claimed) and evidence.threat.radius:
            task = partial(Auditor.test_itself, x=x[claimed])
            ((_, result),) = runner.run("self-test", {"self-test": task})
            evidence.self_test = Check(**result.values)
        else:
            evidence.self_test = NOT_NEEDED
    except deadline.OutOfTime:
        evidence.stopped_by = "the time budget"
    except KeyboardInterrupt:
        evidence.stopped_by = "Ctrl-C"
