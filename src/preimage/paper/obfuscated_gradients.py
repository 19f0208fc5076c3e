"""The defences of Athalye et al. (2018): under plain PGD, their attack, and the audit."""

import json
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from preimage import zoo
from preimage.attacks.calling import scores_of
from preimage.attacks.referee import Referee
from preimage.auditing.borrowing import all_seeded
from preimage.auditing.plan import propose
from preimage.auditing.running import audit
from preimage.auditing.statistics import wilson
from preimage.data.dataset import Data, digest
from preimage.data.reading import read
from preimage.files import PathLike, check_writable, writing
from preimage.paper.cells import Cells
from preimage.paper.chosen_attacks import chosen_attack
from preimage.threat import Threat

STACK = "bit-depth+jpeg+resize-pad"
SHATTERED = ("thermometer", "bit-depth", "jpeg", "lid")
STOCHASTIC = ("crop", "total-variation", "quilting", "sap", "resize-pad")
_SLOW = ("defense-gan", "pixel-defend")
_SLOW_IMAGES = 100
_BATCH_SIZE = 250


def reproduce(
    folder: PathLike,
    data: Any = "mnist",
    threat: str | None = None,
    *,
    defences: Sequence[str] | None = None,
    limit: int = 500,
    effort: str = "standard",
    seed: int = 0,
) -> str:
    """Write the table to `folder` as Markdown and JSON, and return the Markdown.

    The slow purifiers get at most 100 images and a quick audit. By default, grey images get every
    defence at L∞ 0.3; colour images get the shattered and stochastic ones at L∞ 8/255.
    """
    folder = Path(folder)
    check_writable(folder / "obfuscated-gradients.md")
    images = read(data, "test", limit=limit, seed=seed)
    is_grey = images.images.shape[1] == 1
    within = Threat.parse(threat or ("linf:0.3" if is_grey else "linf:8/255"))
    usual = [*zoo.names(), STACK] if is_grey else ["undefended", *SHATTERED, *STOCHASTIC]
    source = (
        data
        if isinstance(data, str) and data in ("mnist", "fashion-mnist")
        else read(data, "train")
    )
    rows, cells = [], Cells(folder / "cells")
    for name in defences or usual:
        print(f"{name} ...", file=sys.stderr)
        model, is_slow = zoo.load(name, source), any(slow in name for slow in _SLOW)
        part = read(images, like=model).sample(_SLOW_IMAGES if is_slow else None, seed)  # type: ignore[arg-type]
        key = {
            "defence": name,
            "threat": str(within),
            "effort": "quick" if is_slow else effort,
            "seed": seed,
        }
        key["digest"] = digest(part.images, part.labels, *model.state_dict().values())
        rows.append(
            cells.get(key, partial(_row, name, model, part, within, str(key["effort"]), seed))
        )

    table = _markdown(rows, within)
    summary = json.dumps({"format_version": 1, "threat": str(within), "rows": rows}, indent=1)
    for suffix, text in [("md", table), ("json", summary)]:
        with writing(folder / f"obfuscated-gradients.{suffix}") as file:
            file.write(text.encode())
    return table


def _row(
    name: str, model: nn.Module, data: Data, threat: Threat, effort: str, seed: int
) -> dict[str, Any]:
    x, y = data.images, data.labels
    report = audit(model, x, y, threat, seed=seed, effort=effort)
    with all_seeded(seed, "chosen"):
        started = time.perf_counter()
        scores_of(model, x, _BATCH_SIZE)
        seconds = (time.perf_counter() - started) / len(x)
        referee = Referee(model, x, y, threat, draws=report.provenance["settings"]["draws"])
        title, attack = chosen_attack(name, model, threat)
        index = referee.survivors
        referee.judge(title, propose(attack, x[index], y[index], threat, _BATCH_SIZE), index)
        chosen = referee.robust_accuracy
    return {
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


def _markdown(rows: list[dict[str, Any]], threat: Threat) -> str:
    lines = [
        f"Accuracy in percent at `{threat}`, with 95% intervals. Attacks give upper bounds.",
        "",
        "| Defence | Images | Clean | Plain PGD | Chosen attack | Audit | Masked | Checks fired |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
    ]
    for row in rows:
        clean, plain, chosen, audited = (
            "{:.1f} ({:.0f}–{:.0f})".format(
                *(100 * v for v in (row[key], *wilson(row[key], row["images"])))
            )
            for key in ("clean", "plain", "chosen", "audit")
        )
        if row["false_alarms"] is not None:
            clean += f"; {100 * row['false_alarms']:.1f} false alarms"
        if row["status"] != "complete":
            audited += f", {row['status']}"
        cells = [
            f"`{row['defence']}`",
            row["images"],
            clean,
            plain,
            f"{chosen}, {row['chosen_attack']}",
            audited,
        ]
        cells += ["yes" if row["masked"] else "no", ", ".join(map(str, row["checks"])) or "none"]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines) + "\n"
