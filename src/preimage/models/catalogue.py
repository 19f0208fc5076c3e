"""What is bundled with the package."""

import json
from dataclasses import dataclass
from pathlib import Path

BUNDLED = Path(__file__).parent.parent / "bundled"


@dataclass(frozen=True)
class BundledModel:
    name: str
    generator: str
    data: str
    accuracy: float
    """On all `images` of the test set."""
    threat: str | None
    certified_accuracy: float | None
    """Right, and proved safe within `threat`."""
    images: int
    command: str
    """The command that made it."""


def list_models() -> list[BundledModel]:
    """The bundled models, with their figures on the test set."""
    entries = json.loads((BUNDLED / "models.json").read_text(encoding="utf-8"))
    return [BundledModel(**entry) for entry in entries]


def sample_folder(data: str) -> Path:
    """A few test images of `mnist` or `fashion-mnist`, with a subfolder for each class."""
    return BUNDLED / "samples" / data
