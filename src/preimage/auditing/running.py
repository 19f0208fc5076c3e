"""`audit`: one honest figure for any PyTorch classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from preimage.attacks.calling import checked
from preimage.attacks.remedies import Surrogate
from preimage.auditing.borrowing import all_seeded, borrowed
from preimage.auditing.checks import run_checks
from preimage.auditing.diagnosis import diagnose
from preimage.auditing.effort import EFFORTS
from preimage.auditing.planting import self_test
from preimage.auditing.preflight import inspect, switched_off
from preimage.auditing.report import Report
from preimage.auditing.shard import Job, audit_shard
from preimage.auditing.summing_up import Evidence, provenance, sum_up
from preimage.auditing.survey import sweep
from preimage.data.dataset import stratified_order
from preimage.errors import require
from preimage.kernels import parse_device
from preimage.progress import track
from preimage.protocols import Certifies
from preimage.threat import Threat

SHARD_SIZE = 500
_BATCH_VALUES = 1_000_000
_POOL_SIZE = 500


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
    progress: bool = False,
) -> Report:
    """Attack `model` on images `x [N, C, H, W]` in [0, 1] with labels `y [N]`, within `threat`.

    `draws` is how often a random model is run to judge one image. `surrogates` maps the path of a
    submodule to a function that replaces it in the backward pass, or to `"identity"`. `effort` is
    `quick`, `standard` or `thorough`. `certificates=False` ignores the model's proofs. `device`
    defaults to the model's own. The model comes back as it was.
    """
    require(
        isinstance(model, nn.Module),
        f"the model must be a torch.nn.Module, not {type(model).__name__}",
    )
    require(effort in EFFORTS, f"unknown effort {effort!r}: use {', '.join(EFFORTS)}")
    require(draws >= 2, "draws must be 2 or more")
    require(batch_size is None or batch_size >= 1, "batch_size must be 1 or more")
    x, y, threat = checked(x, y, threat)
    require(len(x), "there are no images to audit")
    notes, tried = switched_off(model), EFFORTS[effort]
    wanted = None if device is None else parse_device(device)
    size = batch_size or max(1, min(250, _BATCH_VALUES // x[0].numel()))

    with torch.inference_mode(False), borrowed(model, wanted) as model:
        like = _first_weight(model, x).new_empty(0, device=wanted)
        x, y = x.cpu(), y.cpu()
        # Every prefix of this order is a fair sample, and so is every shard.
        order = stratified_order(y, seed)

        def take(index: Tensor) -> tuple[Tensor, Tensor]:
            return x[index].to(like), y[index].to(like.device)

        sample_size = tried.sample if size >= 32 else min(tried.sample, 8)
        pool, sample = take(order[:_POOL_SIZE]), take(order[:sample_size])
        with all_seeded(seed, "survey"):
            facts = inspect(model, pool[0][: min(size, 16)], y)
            can_prove = (
                certificates and isinstance(model, Certifies) and getattr(model, "has_proofs", True)
            )
            prover: Any = model if can_prove else None
            job = Job(model, threat, tried, draws if facts.is_random else 1, size, prover)
            diagnosis = diagnose(
                model,
                *pool,
                threat,
                is_random=facts.is_random,
                surrogates=surrogates or {},
                effort=tried,
                batch_size=size,
            )
            surveyed = job.referee(*sample)
            checks = run_checks(surveyed, tried)
            curve = sweep(surveyed, diagnosis.views[0], tried, prover)

        results = []
        for number, index in enumerate(track(order.split(SHARD_SIZE), "audit", show=progress)):
            with all_seeded(seed, "shard", number):
                earlier = None if number else surveyed
                results.append(audit_shard(job, diagnosis, *take(index), index, pool[0], earlier))

        is_claimed = torch.cat(
            [(r.columns["robust"] >= 0.5) & ~r.columns["proved"] for r in results]
        )
        with all_seeded(seed, "self-test"):
            claimed, _ = take(order[is_claimed][: tried.plants])
            planted = self_test(diagnosis.views[0], claimed, threat, tried, size)

        settings = {"seed": seed, "effort": effort, "draws": job.draws, "batch_size": size}
        settings |= {"certificates": bool(prover), "surrogates": sorted(surrogates or {})}
        evidence = Evidence(job, facts, diagnosis, checks, planted, curve, order, results, notes)
        names = classes or getattr(model, "classes", None)
        return sum_up(evidence, x, y, names, provenance(model, x, y, like.device, settings))


def _first_weight(model: nn.Module, x: Tensor) -> Tensor:
    """A tensor with the device and the precision that the model's input should have."""
    tensors = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    first = next(tensors, x)
    require(
        first.dtype in (torch.float32, torch.float64),
        f"{first.dtype} is too coarse for small changes to an image: "
        "audit model.float(), or wrap the model in one that takes float32 images",
    )
    return first
