"""Image classification that survives adversarial input, and the means to prove it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from preimage.errors import BrokenCertificate, Error

if TYPE_CHECKING:
    from preimage import attacks, zoo
    from preimage.atlas.model import AtlasClassifier
    from preimage.atlas.settings import AtlasSettings
    from preimage.auditing.report import Report, load_report
    from preimage.auditing.running import audit
    from preimage.data.dataset import Data
    from preimage.data.preparing import Preparation
    from preimage.data.reading import read
    from preimage.gan.settings import GanSettings
    from preimage.inversion.classifier import Inversion, InversionClassifier
    from preimage.inversion.fast import FastSolver
    from preimage.inversion.iterative import wrap
    from preimage.inversion.paper import PaperSolver
    from preimage.models.catalogue import list_models
    from preimage.models.classifying import classify, classify_each
    from preimage.models.estimator import Estimator as Estimator
    from preimage.models.evaluating import evaluate
    from preimage.models.explaining import explain, save_samples
    from preimage.models.exporting import export
    from preimage.models.loading import load
    from preimage.models.training import train
    from preimage.threat import Threat

__version__ = "0.1.0"

# Imported on first use, so that `import preimage` and `preimage --help` do not wait for PyTorch.
_HOMES = {
    "AtlasClassifier": "atlas.model",
    "AtlasSettings": "atlas.settings",
    "Data": "data.dataset",
    "Estimator": "models.estimator",
    "Preparation": "data.preparing",
    "export": "models.exporting",
    "FastSolver": "inversion.fast",
    "GanSettings": "gan.settings",
    "Inversion": "inversion.classifier",
    "InversionClassifier": "inversion.classifier",
    "PaperSolver": "inversion.paper",
    "Report": "auditing.report",
    "Threat": "threat",
    "audit": "auditing.running",
    "load_report": "auditing.report",
    "classify": "models.classifying",
    "classify_each": "models.classifying",
    "evaluate": "models.evaluating",
    "explain": "models.explaining",
    "list_models": "models.catalogue",
    "load": "models.loading",
    "read": "data.reading",
    "save_samples": "models.explaining",
    "train": "models.training",
    "wrap": "inversion.iterative",
}

__all__ = [
    "AtlasClassifier",
    "AtlasSettings",
    "BrokenCertificate",
    "Data",
    "Error",
    "FastSolver",
    "GanSettings",
    "Inversion",
    "InversionClassifier",
    "PaperSolver",
    "Preparation",
    "Report",
    "Threat",
    "attacks",
    "audit",
    "classify",
    "classify_each",
    "evaluate",
    "explain",
    "export",
    "list_models",
    "load",
    "load_report",
    "read",
    "save_samples",
    "train",
    "wrap",
    "zoo",
]


def __getattr__(name: str) -> Any:
    if name in ("attacks", "zoo"):
        return import_module(f"preimage.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'preimage' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"preimage.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
