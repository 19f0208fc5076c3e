"""The checks on where a training command writes, made before it trains."""

import os
from pathlib import Path

from preimage.errors import require
from preimage.runtime.files import Recogniser, check_writable


def prepare_destination(output: Path, data: str, own: Recogniser) -> Path:
    """Check that weights can go to `output`, and return the folder for their checkpoints."""
    # Weights are no image, and beside the class folders they change nothing that is read.
    is_on_top = os.path.realpath(output.parent) == os.path.realpath(os.path.expanduser(data))
    check_writable(output, [] if is_on_top else [data], own)
    checkpoints = output.with_name(f"{output.name}.checkpoints")
    require(
        checkpoints.is_dir() or not os.path.lexists(checkpoints),
        f"cannot keep checkpoints in {checkpoints}: a file is there",
    )
    return checkpoints
