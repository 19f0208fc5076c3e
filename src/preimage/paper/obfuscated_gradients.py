"""The defences of Athalye et al. (2018): under plain PGD, their attack, and the audit."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from preimage import zoo
from preimage.attacks.batches import propose
from preimage.attacks.referee import Referee
from preimage.auditing.api import audit
from preimage.data.dataset import Data
from preimage.data.reader import read
from preimage.paper import results
from preimage.paper.chosen_attacks import chosen_attack
from preimage.paper.markdown import markdown_table, with_interval
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import parse_device
from preimage.shards.result_store import Result, ResultStore
from preimage.shards.runner import Runner, Where
from preimage.targets.calls import scores_of
from preimage.targets.model_state import all_seeded
from preimage.threats import Threat

STACK = "bit-depth+jpeg+resize-pad"
SHATTERED = ("thermometer", "bit-depth", "jpeg", "lid")
STOCHASTIC = ("crop", "total-variation", "quilting", "sap", "resize-pad")
_SLOW = ("defense-gan", "ae-gan", "pixel-defend")
_SLOW_IMAGES = 100
_BATCH_SIZE = 250
_OPENING = "Accuracy in percent at `"


def reproduce(
    folder: PathLike,
    data: Any = "mnist",
    threat: str | None = None,
    *,
    defences: Sequence[str] | None = None,
    limit: int = 500,
    effort: str = "standard",
    seed: int = 0,
    device: str | torch.device = "cpu",
    where: Where = Where(),
) -> str:
    """Write the table to `folder` as Markdown and JSON, and return the Markdown.

    The slow purifiers get at most 100 images and a quick audit. By default, grey images get every
    defence at L∞ 0.3; colour images get the shattered and stochastic ones at L∞ 8/255.
    """
    folder = Path(folder)
    results.check(folder / "obfuscated-gradients", _OPENING, [data])
    images = read(data, "test", limit=limit, seed=seed)
    is_grey = images.images.shape[1] == 1
    within = Threat.parse(threat or ("linf:0.3" if is_grey else "linf:8/255"))
    usual = [*zoo.names(), STACK] if is_grey else ["undefended", *SHATTERED, *STOCHASTIC]
    source = (
        data
        if isinstance(data, str) and data in ("mnist", "fashion-mnist")
        else read(data, "train")
    )
    tasks = {}
    for name in defences or usual:
        model, is_slow = zoo.load(name, source), any(slow in name for slow in _SLOW)
        part = read(images, like=model).sample(_SLOW_IMAGES if is_slow else None, seed)  # type: ignore[arg-type]
        tried = "quick" if is_slow else effort
        key = results.cell_name(name, within, tried, seed, results.fingerprint(model, part))
        tasks[key] = partial(
            _row, name=name, model=model, data=part, threat=within, effort=tried, seed=seed
        )
    with Runner(device, ResultStore(folder / "cells"), where, progress=True) as runner:
        finished = dict(runner.run("defences", tasks))

    rows = [finished[key].values for key in tasks]
    table = _markdown(rows, within)
    results.save(
        folder / "obfuscated-gradients", _OPENING, table, {"threat": str(within), "rows": rows}
    )
    return table


def _row(
    device: str | torch.device,
    name: str,
    model: nn.Module,
    data: Data,
    threat: Threat,
    effort: str,
    seed: int,
) -> Result:
    x, y = (part.to(parse_device(device)) for part in (data.images, data.labels))
    report = audit(model.to(x.device), x, y, threat, seed=seed, effort=effort)
    if report.stopped_by:
        raise KeyboardInterrupt
    with all_seeded(seed, "chosen"):
        started = time.perf_counter()
        scores_of(model, x, _BATCH_SIZE)
        seconds = (time.perf_counter() - started) / len(x)
        referee = Referee(model, x, y, threat, draws=report.draws)
        title, attack = chosen_attack(name, model, threat)
        index = referee.survivors
        referee.judge(title, propose(attack, x[index], y[index], threat, _BATCH_SIZE), index)
        chosen = referee.robust_accuracy
    values = {
        "defence": name,
        "images": len(x),
        "effort": effort,
        "clean": report.clean_accuracy,
        "false_alarms": report.false_alarms,
        "plain": report.plain_accuracy,
        "chosen_attack": title,
        "chosen": chosen,
        "audit": report.robust_accuracy,
        "status": report.status,
        "masked": report.masked,
        "checks": [number for number, check in enumerate(report.checks, 1) if check.fired],
        "findings": [finding.summary for finding in report.findings],
        "attacks": report.attacks,
        "seconds_an_image": seconds,
    }
    return Result(values)


def _markdown(rows: list[dict[str, Any]], threat: Threat) -> str:
    header = ["Defence", "Images", "Clean", "Plain PGD", "Chosen attack", "Audit", "Masked"]
    lines = []
    for row in rows:
        clean, plain, chosen, audited = (
            with_interval(row[key], row["images"]) for key in ("clean", "plain", "chosen", "audit")
        )
        if row["false_alarms"] is not None:
            clean += f"; {100 * row['false_alarms']:.1f} false alarms"
        if row["status"] != "complete":
            audited += f", {row['status']}"
        figures = [clean, plain, f"{chosen}, {row['chosen_attack']}", audited]
        signs = ["yes" if row["masked"] else "no", ", ".join(map(str, row["checks"])) or "none"]
        lines.append([f"`{row['defence']}`", row["images"], *figures, *signs])
    caption = f"{_OPENING}{threat}`, with 95% intervals. Attacks give upper bounds."
    return f"{caption}\n\n{markdown_table([*header, 'Checks fired'], lines)}"
