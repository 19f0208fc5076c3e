"""Finished cells of a table, kept on disk so that a stopped run goes on."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preimage.errors import Error, first_line
from preimage.files import writing
from preimage.seeding import derive_seed


class Cells:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: dict[str, Any], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The cell for `key`, which must hold everything that its value depends on."""
        path = self.folder / f"{derive_seed(sorted(key.items())):08x}.json"
        if not path.exists():
            content = {"format_version": 1, "key": key, "value": compute()}
            with writing(path) as file:
                file.write(json.dumps(content, indent=1).encode())
        try:
            value: dict[str, Any] = json.loads(path.read_bytes())["value"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(
                f"cannot read {path} ({first_line(error)}): delete it to compute it again"
            ) from error
        return value
