"""A model as bytes for a worker, with the user's own code that the worker does not have."""

import io
import site
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from preimage.errors import Error, first_line

_INSTALLED: tuple[str | Path, ...] = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parent.parent,
)


def _is_own_code(module: object) -> bool:
    file = getattr(module, "__file__", None) or ""
    return file.endswith(".py") and not any(map(Path(file).is_relative_to, _INSTALLED))


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a class, function or module by value unless it comes from an installed package."""

    def __init__(self, file: io.BytesIO, undo: ExitStack) -> None:
        super().__init__(file)
        self.undo = undo

    def reducer_override(self, obj: Any) -> Any:
        is_code = isinstance(obj, type | FunctionType)
        module = sys.modules.get(obj.__module__) if is_code else obj
        if (
            isinstance(module, type(sys))
            and _is_own_code(module)
            and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module)
            self.undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return super().reducer_override(obj)


def pack(value: object) -> bytes:
    buffer = io.BytesIO()
    try:
        with ExitStack() as undo:
            _Packer(buffer, undo).dump(value)
    except Exception as error:
        raise Error(f"the model cannot be sent to a worker: {first_line(error)}") from error
    return buffer.getvalue()


def unpack(packed: bytes) -> Any:
    """Only ever called on a worker, with what `pack` made."""
    return cloudpickle.loads(packed)
