"""`preimage models`."""

import json

from preimage.cli import options
from preimage.cli.output import percent, print_table
from preimage.models.catalogue import list_models


def models(as_json: options.Json = False) -> None:
    """List the bundled models, with their figures."""
    bundled = list_models()
    if as_json:
        print(json.dumps([vars(entry) for entry in bundled]))
        return
    rows = [("name", "generator", "test images", "accuracy", "proved accuracy")]
    for entry in bundled:
        share = entry.certified_accuracy
        proved = "no proof" if share is None else f"{percent(share)} at {entry.threat}"
        rows.append(
            (entry.name, entry.generator, f"{entry.images:,}", percent(entry.accuracy), proved)
        )
    print_table(rows)
