"""What makes two runs the same audit, so that one may go on where the other stopped."""

import json
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import preimage
from preimage.attacks.boundary import bisect
from preimage.auditing.checks.sanity import answers, differs
from preimage.auditing.job import Job
from preimage.auditing.results.storage import check_folder, remove_report
from preimage.auditing.stages.search import Search
from preimage.data.dataset import digest
from preimage.errors import Error, first_line, require
from preimage.shards.result_store import Result, ResultStore

_IDENTITY = "identity"
_BRACKETS, _BISECTIONS = 6, 10
# Another processor or thread count changes the scores by less than this share of their spread.
_ROUNDING = 0.01


def provenance(job: Job, x: Tensor, y: Tensor) -> dict[str, Any]:
    """What someone needs to repeat the audit, and to know that it is the same one."""
    libraries = {name: metadata.version(name) for name in ("numpy", "pyautoattack", "foolbox")}
    versions = {"preimage": preimage.__version__, "torch": str(torch.__version__), **libraries}
    return {
        "versions": {**versions, "python": platform.python_version()},
        "settings": asdict(job.settings),
        "model": type(job.target.module).__name__,
        "model_sha256": job.target.fingerprint(),
        "data_sha256": digest(x, y),
    } | job.target.provenance


def boundary_probes(search: Search) -> Tensor:
    """Close pairs of points on either side of the boundaries of the labels and of the detector.

    Any change to a model's decisions or thresholds shows there, even if it returns bare labels.
    """
    referee, x = search.referee, search.x
    if search.is_random:
        return x[:0]
    rows = (referee.distances > 0).logical_and(referee.distances.isfinite()).nonzero()[:, 0]
    count = 1 if search.job.is_large else _BRACKETS
    rows = rows[:count].to(x.device)
    pairs: tuple[Tensor, ...] = bisect(
        referee.fools, x[rows], referee.closest[rows].float(), rows, _BISECTIONS
    )
    if search.target.has_detector:
        odd = torch.cat([search.best.points, search.threat.random_edge(x), torch.rand_like(x)])
        found = referee.rejected(odd).nonzero()[:count, 0]
        rows = found % len(x)
        pairs += bisect(lambda p, _: referee.rejected(p), x[rows], odd[found], rows, _BISECTIONS)
    return torch.cat(pairs)


def behaves_the_same(job: Job, result: Result, x: Tensor) -> bool:
    """Whether the model answers a stored shard's clean and attacked images as it did then."""
    target, stored, x = job.target, result.tensors["answers"], x.to(job.pool.device)
    now = answers(target, torch.cat([result.tensors["probes"].to(x), x]), job.draws)
    if now.shape != stored.shape:
        return False
    if job.draws > 1:
        noise = float((now[1].sum() + 1e-9) / (stored[1].sum() + 1e-9))
        return 0.8 < noise < 1.25 and float(differs(stored, now, _ROUNDING).float().mean()) < 0.03
    proved = result.tensors["proved"]
    if job.settings.certificates and not job.has_radius:
        radii = result.tensors["proved_radii"]
        if (target.proved_radii(x, job.threat) < (1 - _ROUNDING) * radii).any():
            return False
    is_proved = not proved.any() or target.certify(x[proved], job.threat).all()
    return bool(is_proved and not (stored[1].any() or differs(stored, now, _ROUNDING).any()))


def _identity(threat: str, origin: dict[str, Any]) -> dict[str, Any]:
    settings = {name.replace("_", " "): value for name, value in origin["settings"].items()}
    return {
        "threat": threat,
        "model": origin["model_sha256"],
        "data set": origin["data_sha256"],
        "version of preimage": origin["versions"]["preimage"],
    } | {f"setting for {name}": value for name, value in settings.items()}


def open_store(
    folder: Path, threat: str, origin: dict[str, Any], images: int, overwrite: bool
) -> ResultStore:
    """The shards in `folder`, if they have this audit's settings. `overwrite` clears the folder."""
    store, mine, report = (
        ResultStore(folder / "shards"),
        _identity(threat, origin),
        folder / "report.json",
    )
    check_folder(folder, range(images))
    stored = _shard_files(folder)
    if overwrite:
        _clear(folder)
    elif earlier := store.get(_IDENTITY):
        others = [earlier.values]
        # A report may have been saved here since.
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads(report.read_bytes())
            others.append(_identity(content["threat"], content["provenance"]))
        changed = [name for other in others for name in mine if other.get(name) != mine[name]]
        refuse_if(changed, folder, f"an audit with another {next(iter(changed), '')}")
        return store
    else:
        refuse_if(stored or report.exists(), folder, "results that this audit cannot go on from")
    store.put(_IDENTITY, Result(mine))
    return store


def open_union(folder: Path, threats: str, images: int, overwrite: bool) -> None:
    """Make sure that `folder` holds no audit but one of those `threats`, whose shards lie below."""
    check_folder(folder, range(images))
    if overwrite:
        _clear(folder)
    is_other = bool(_shard_files(folder))
    with suppress(FileNotFoundError):
        is_other |= json.loads((folder / "report.json").read_bytes())["threat"] != threats
    refuse_if(is_other, folder, "an audit with another threat")


def _shard_files(folder: Path) -> list[Path]:
    return list(ResultStore(folder / "shards").own_files("[0-9]" * 6, "self-test", _IDENTITY))


def _clear(folder: Path) -> None:
    try:
        for path in _shard_files(folder):
            path.unlink()
        remove_report(folder)
    except OSError as error:
        raise Error(f"cannot clear {folder}: {first_line(error)}") from error


def refuse_if(condition: object, folder: object, what: str) -> None:
    require(not condition, f"{folder} holds {what}: choose another folder, or use --overwrite")
