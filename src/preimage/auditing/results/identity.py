"""What makes two runs the same audit, so that one may go on where the other stopped."""

import json
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import preimage
from preimage.auditing.results.report import remove_report
from preimage.data.dataset import digest
from preimage.errors import Error, first_line, require
from preimage.runtime.files import check_writable
from preimage.shards.result_store import Result, ResultStore
from preimage.targets.calls import scores_of
from preimage.targets.model_state import same_draws
from preimage.threats import Threat

_IDENTITY = "identity"


def provenance(model: nn.Module, x: Tensor, y: Tensor, settings: dict[str, Any]) -> dict[str, Any]:
    """What someone needs to repeat the audit, and to know that it is the same one."""
    libraries = {name: metadata.version(name) for name in ("numpy", "pyautoattack", "foolbox")}
    versions = {"preimage": preimage.__version__, "torch": str(torch.__version__), **libraries}
    weights = [value for value in model.state_dict().values() if isinstance(value, Tensor)]
    structure = repr([(path, type(part).__name__) for path, part in model.named_modules()])
    return {
        "versions": {**versions, "python": platform.python_version()},
        "settings": settings,
        "model": type(model).__name__,
        "model_sha256": digest(torch.tensor(list(structure.encode())), *weights),
        "data_sha256": digest(x, y),
    }


def behaviour(model: nn.Module, x: Tensor, threat: Threat, like: Tensor) -> Tensor:
    """Scores near `x`, which tell apart models that differ only in their code.

    Empty for a model that draws from a generator of its own, and so never repeats itself.
    """

    def scores() -> Tensor:
        with same_draws():
            return scores_of(model, threat.random_point(x).to(like)).nan_to_num(0, 0, 0).cpu()

    first = scores()
    return first if _agree(first, scores()) else first[:0]


def _agree(first: Tensor, second: Tensor) -> bool:
    """Up to the rounding that another processor or thread count brings."""
    if not (len(first) and len(second)):
        return True
    slack = 1e-3 * float(first.std())
    return first.shape == second.shape and (
        float(((first - second).abs() <= slack).float().mean()) >= 0.9
    )


def _identity(threat: str, origin: dict[str, Any]) -> dict[str, Any]:
    settings = {name.replace("_", " "): value for name, value in origin["settings"].items()}
    return {
        "threat": threat,
        "model": origin["model_sha256"],
        "data set": origin["data_sha256"],
        "version of preimage": origin["versions"]["preimage"],
    } | {f"setting for {name}": value for name, value in settings.items()}


def open_store(
    folder: Path, threat: Threat, origin: dict[str, Any], scores: Tensor, overwrite: bool
) -> ResultStore:
    """The shards in `folder`, if they belong to this audit. `overwrite` clears the folder."""
    place, report = folder / "shards", folder / "report.json"
    check_writable(place / _IDENTITY)
    store, mine = ResultStore(place), _identity(str(threat), origin)
    stored = [*place.glob("[0-9]" * 6 + ".safetensors"), *place.glob("self-test.safetensors")]
    if overwrite:
        try:
            for path in stored:
                path.unlink()
            remove_report(folder)
        except OSError as error:
            raise Error(f"cannot clear {folder}: {first_line(error)}") from error
    elif earlier := store.get(_IDENTITY):
        others = [earlier.values]
        # A report may have been saved here since.
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = json.loads(report.read_bytes())
            others.append(_identity(content["threat"], content["provenance"]))
        changed = [name for other in others for name in mine if other.get(name) != mine[name]]
        changed += [] if _agree(earlier.tensors["scores"], scores) else ["model"]
        _refuse_if(changed, folder, f"an audit with another {next(iter(changed), '')}")
        return store
    else:
        _refuse_if(stored or report.exists(), folder, "results that this audit cannot go on from")
    store.put(_IDENTITY, Result(mine, {"scores": scores}))
    return store


def _refuse_if(condition: object, folder: Path, what: str) -> None:
    require(not condition, f"{folder} holds {what}: choose another folder, or use --overwrite")
