"""Loading a model of transformers from the Hugging Face hub or a folder, with no code or pickle."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from preimage.errors import Error, first_line, require
from preimage.runtime.files import PathLike
from preimage.runtime.kernels import linear
from preimage.runtime.model_file import diagnose

PREFIX = "hf:"
_CONFIGURATION = ["config.json", "preprocessor_config.json", "processor_config.json"]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LOCAL_AND_SAFE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


@dataclass(frozen=True)
class Pretrained:
    network: Any
    """transformers' own model, in float32, frozen and in eval mode."""
    processor: Any
    revision: str | None
    """The commit on the hub, or None for a folder."""


class _Linear(nn.Linear):
    """`nn.Linear` on the fastest kernel that the processor has."""

    def forward(self, input: Tensor) -> Tensor:
        rows = linear(input.reshape(-1, self.in_features), self.weight, self.bias)
        return rows.view(*input.shape[:-1], self.out_features)


def is_pretrained(source: Any) -> bool:
    """Whether `source` is `hf:NAME`, or a folder that `save_pretrained` wrote."""
    is_name = isinstance(source, str | os.PathLike)
    return is_name and (os.fspath(source).startswith(PREFIX) or _local_folder(source) is not None)


def _local_folder(source: PathLike) -> Path | None:
    folder = Path(os.path.expanduser(os.fspath(source).removeprefix(PREFIX)))
    return folder if os.path.isfile(folder / "config.json") else None


def load_pretrained(source: PathLike, *, with_head: bool) -> Pretrained:
    """Load a model of transformers and its image processor.

    Args:
        source: `hf:NAME`, `hf:NAME@REVISION`, or a folder that `save_pretrained` wrote.
        with_head: Load it as an image classifier, and not as a bare encoder.

    Returns:
        The network, the processor and the revision.

    Raises:
        Error: The model cannot be fetched and is not cached, needs remote code, has no
            safetensors, is damaged, or lacks some of its weights.
    """
    repository, _, revision = os.fspath(source).removeprefix(PREFIX).partition("@")
    local = _local_folder(source)
    with quiet(), torch.inference_mode(False):
        folder = local or _fetch(repository, revision or None, _CONFIGURATION)
        try:
            _check_configuration(folder, with_head)
            if not local:
                _fetch(repository, folder.name, [_WEIGHTS, _INDEX, "model-*.safetensors"])
            _check_weights(folder)
            return Pretrained(*_build(folder, with_head), None if local else folder.name)
        except Exception as error:
            # transformers has no exception of its own for a folder that it cannot use.
            raise Error(f"cannot load {source}: {first_line(error)}") from error


@contextmanager
def quiet() -> Iterator[None]:
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def _fetch(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder of the snapshot, which is named by its commit. Offline, it is the cached one."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:
        causes = {
            errors.GatedRepoError: "it is gated: ask for access on its page, and set HF_TOKEN",
            errors.RepositoryNotFoundError: "the hub has no such model, or it needs your HF_TOKEN",
            errors.HFValidationError: "it is neither a model's folder nor a name on the hub",
            errors.LocalEntryNotFoundError: "the hub cannot be reached, and no copy is cached",
        }
        known = (cause for kind, cause in causes.items() if isinstance(error, kind))
        cause = next(known, first_line(error))
        raise Error(f"cannot fetch {PREFIX}{repository}: {cause}") from error


def _check_configuration(folder: Path, with_head: bool) -> None:
    import transformers

    found = {
        name: json.loads((folder / name).read_bytes())
        for name in _CONFIGURATION
        if (folder / name).is_file()
    }
    require("config.json" in found, "it has no config.json, so it is no model of transformers")
    require(
        not any(part.get("auto_map") for part in found.values()),
        "it needs remote code, which preimage never runs",
    )
    config = found["config.json"]
    require(
        "transformers_weights" not in config,
        "it names a file of weights of its own, which may be a pickle",
    )
    kind, known = config.get("model_type"), transformers.CONFIG_MAPPING
    require(kind, "it is no model of transformers")
    require(kind in known, f"transformers {transformers.__version__} has no model of type {kind}")
    require(
        not with_head or known[kind] in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        f"a model of type {kind} is no image classifier",
    )
    require(len(found) > 1, "it has no preprocessor_config.json to give its size and normalisation")


def _check_weights(folder: Path) -> None:
    names = {_WEIGHTS}
    if (folder / _INDEX).is_file() and not (folder / _WEIGHTS).is_file():
        names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    for name in names:
        require(
            name.endswith(".safetensors") and (folder / name).is_file(),
            "its weights are not there as safetensors, and preimage never opens a pickle",
        )
        require(not (mishap := diagnose(folder / name)), f"{name}: {mishap}")


def _build(folder: Path, with_head: bool) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    network, loading = (
        AutoModelForImageClassification if with_head else AutoModel
    ).from_pretrained(
        folder,
        use_safetensors=True,
        dtype=torch.float32,
        # Named, so that no configuration can ask for a kernel from the hub.
        attn_implementation="eager",
        output_loading_info=True,
        **_LOCAL_AND_SAFE,
    )
    missing = sorted(k for k in loading["missing_keys"] if not k.endswith("num_batches_tracked"))
    if not with_head and any(key.startswith("pooler.") for key in missing):
        # A classifier's file leaves the encoder's pooling layer out.
        network.pooler, missing = None, [k for k in missing if not k.startswith("pooler.")]
    require(not missing, f"it has no trained weights for {', '.join(missing[:2])}")
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
    network.to(memory_format=torch.channels_last).requires_grad_(False).eval()
    return network, AutoImageProcessor.from_pretrained(folder, backend="pil", **_LOCAL_AND_SAFE)
