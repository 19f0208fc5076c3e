"""The model and the data that `preimage audit` is pointed at."""

import contextlib
import importlib
import importlib.util
import os
import sys
import traceback
import zipfile
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import preimage
from preimage.data.dataset import Data
from preimage.data.pictures.preparation import Preparation
from preimage.data.reader import Template
from preimage.errors import Error, first_line, require
from preimage.runtime.model_file import diagnose
from preimage.targets.calls import scores_of
from preimage.targets.kinds import is_source, open_target
from preimage.targets.model_state import frozen
from preimage.targets.onnx.target import OnnxTarget
from preimage.targets.target import Target
from preimage.zoo import catalogue

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_ORDER_SAMPLE = 48


def load_target(name: str, data: str) -> Target:
    """A preimage model, a defence for `data`, what `audit` opens by name, or `file.py:function`."""
    return open_target(name if is_source(name) else load_model(name, data))


def load_model(name: str, data: str) -> Any:
    if catalogue.is_name(name):
        require(
            not os.path.isfile(name),
            f"{name!r} is both a defence and a file here: write ./{name} for the file",
        )
        return catalogue.load(name, data)
    source, _, function = name.rpartition(":")
    if not (source and function.isidentifier()) or os.path.exists(name):
        is_checkpoint = name.endswith((".pt", ".pth", ".ckpt")) and os.path.isfile(name)
        if name.endswith(".py") or (is_checkpoint and not diagnose(Path(name))):
            raise Error(f"{name} is no model by itself: give file.py:function, which builds it")
        return preimage.load(name)
    try:
        # Standard output is for results.
        with contextlib.redirect_stdout(sys.stderr):
            module = _import(source)
            require(hasattr(module, function), f"{source} has no function {function}")
            model = getattr(module, function)()
    except Error:
        raise
    except Exception as error:
        cause = _bad_weights(error) or f"{type(error).__name__}: {first_line(error)}"
        raise Error(f"{name} failed: {cause}") from error
    if not callable(model):
        raise Error(f"{name} must return a module or a function, not {type(model).__name__}")
    return model


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    path = Path(source).resolve()
    require(path.is_file(), f"found no file {source}")
    sys.path.insert(0, str(path.parent))
    name = f"_audited_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _bad_weights(error: Exception) -> str | None:
    """Loaders report a bad file in their own terms. Its path is still among their variables."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for value in (value for frame in reversed(frames) for value in frame.f_locals.values()):
        if (
            isinstance(value, str | Path)
            and str(value).endswith(_WEIGHT_SUFFIXES)
            and os.path.isfile(value)
        ):
            path = Path(value)
            with path.open("rb") as file:
                is_cut = file.read(2) == b"PK" and not zipfile.is_zipfile(path)
            is_cut = is_cut or type(error).__name__ in ("SafetensorError", "EOFError")
            if cause := diagnose(path) or (is_cut and "it is cut short or damaged"):
                return f"cannot load {path}: {cause}"
    return None


def read_for(
    target: Target,
    source: str,
    *,
    split: str,
    classes: str | None,
    size: tuple[int, int] | None,
    limit: int | None,
    seed: int,
    bits: int | None = None,
) -> Data:
    """The images as `target` takes them, labelled by the position of their class in its scores."""
    names = _class_names(classes) if classes else target.names
    data = preimage.read(
        source,
        split,
        like=Template(names, _preparation(target, size)),
        size=size,
        reduce=False,
        crop=True,
        bits=bits,
        limit=limit,
        seed=seed,
    )
    is_numbered = not names and all(name.isdecimal() and len(name) < 7 for name in data.classes)
    numbers = torch.tensor([int(name) for name in data.classes] if is_numbered else [])
    target.names = names
    with frozen(target.module, None) as target.module:
        try:
            count = _count_classes(target, data, numbers)
        except Error:
            if data.images.shape[1] != 1:
                raise
            # Grey pictures are often stored in colour files, for models that take colour.
            coloured = replace(data, images=data.images.expand(-1, 3, -1, -1))
            with contextlib.suppress(Error):
                count, data = _count_classes(target, coloured, numbers), coloured
            if data is not coloured:
                raise
        if not names and data.names and _follows_sorted_names(target, data, count):
            raise _two_orders(data.classes)
    if names:
        require(
            len(names) == count, f"{len(names)} classes are named, but the model scores {count}"
        )
        return data
    if all(name.isdecimal() and int(name) < count for name in data.classes):
        return preimage.read(data, like=Template([str(i) for i in range(count)]))
    require(
        len(data.classes) == count,
        f"the data has {len(data.classes)} classes and the model scores {count}: "
        "name the model's classes, in its order, with --classes",
    )
    # Labels that were stored as numbers have only one order.
    is_text = data.names or not all(name.lstrip("-").isdecimal() for name in data.classes)
    if is_text and sorted(data.classes) != list(data.classes):
        raise _two_orders(data.classes)
    print(f"Taking the model's classes to be, in order: {list(data.classes)[:20]}", file=sys.stderr)
    return data


def _preparation(target: Target, size: tuple[int, int] | None) -> Preparation | None:
    """The model's own, or a resize and a centre crop to the shape that it declares."""
    if isinstance(own := getattr(target.module, "preparation", None), Preparation):
        return own
    if isinstance(target, OnnxTarget):
        channels, *sides = target.shape
        height, width = size or sides
        if channels and height and width:
            return Preparation((channels, height, width), resize=min(height, width))
    return None


def _follows_sorted_names(target: Target, data: Data, count: int) -> bool:
    """Whether a model learnt folders 0, 1, 2, ..., 10 in the order 0, 1, 10, 2, ..."""
    order = sorted(map(str, range(count)))
    if count <= 10 or not set(data.classes) <= set(order):
        return False
    sample = data.sample(_ORDER_SAMPLE)
    labels = scores_of(target, sample.images.to(target.device or "cpu"), 16).argmax(1)
    pairs = list(zip(labels.tolist(), (data.classes[i] for i in sample.labels), strict=True))
    by_name = sum(order[label] == name != str(label) for label, name in pairs)
    by_number = sum(order[label] != name == str(label) for label, name in pairs)
    return by_name > 2 * by_number + 2


def _two_orders(classes: tuple[str, ...]) -> Error:
    def listed(names: list[str]) -> str:
        return ",".join(names[:12]) + (",..." if len(names) > 12 else "")

    return Error(
        f"the model's classes may be in natural order ({listed(list(classes))}) or in that of "
        f"sorted() and ImageFolder ({listed(sorted(classes))}): give its order with --classes"
    )


def _count_classes(target: Target, data: Data, numbers: torch.Tensor) -> int:
    """`numbers` are the classes' names, if those are numbers. Bare labels show no count."""
    sample = data.sample(_ORDER_SAMPLE)
    y = numbers[sample.labels] if len(numbers) else sample.labels
    target.connect(sample.images.to(target.device or "cpu"), y, None, target.batch_size)
    is_bare = target.readout.form == "labels" and not target.names
    return max([len(data.classes), *(numbers + 1).tolist()]) if is_bare else target.classes


def _class_names(text: str) -> list[str]:
    if not os.path.isfile(text):
        require("," in text, f"found no file {text}: --classes takes a file, or names as in a,b,c")
        return [name.strip() for name in text.split(",")]
    try:
        lines = Path(text).read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise Error(f"{text} is not UTF-8 text") from None
    require(names := [line.strip() for line in lines if line.strip()], f"{text} names no class")
    return names
