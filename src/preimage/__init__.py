"""Image classification that survives adversarial input, and the means to prove it."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# The stub beside this file lists the public names. Each is imported on first use, so that `--help`
# does not wait for PyTorch. No library does this for us: `Preparation` must work with none.
_STUB = Path(__file__).with_suffix(".pyi").read_text("utf-8")
_HOMES = {name: home for home, name in re.findall(r"from (\S+) import (\w+)", _STUB)}
# `import *` must work without the [sklearn] extra.
__all__ = sorted(_HOMES.keys() - {"Estimator"})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'preimage' has no attribute {name!r}")
    if _HOMES[name] == ".":
        return import_module(f".{name}", __name__)
    globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
