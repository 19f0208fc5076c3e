"""Resizing with Pillow, and the operator norm of doing so."""

from functools import lru_cache

import numpy as np
from PIL import Image

from preimage.data.pictures.bound import FLOAT_STEP, LEVEL, Bound

FILTERS = {kind.name.lower(): kind for kind in Image.Resampling}
# Measuring a norm takes time that grows with the square of the side.
_LONGEST_BOUNDED_SIDE = 16_384
_STRIP = 256


def resized(
    layers: list[Image.Image], size: tuple[int, int], resample: str, bound: Bound
) -> list[Image.Image]:
    """`layers` at `size`, which is a width and a height."""
    first = layers[0]
    if first.size == size:
        return layers
    # A resize spreads each changed pixel over several.
    if bound.order == 0 or max(first.size) > _LONGEST_BOUNDED_SIDE:
        bound.drop()
    if bound.order:
        # Pillow resizes one axis, rounds, and resizes the other. Its versions differ in the order.
        slacks = []
        for axes in [(0, 1), (1, 0)]:
            passes, sides = Bound(bound.order), list(first.size)
            for axis in axes:
                if (old := sides[axis]) != (new := size[axis]):
                    sides[axis] = new
                    passes.scale(_norm(old, new, resample, bound.order))
                    count = sides[0] * sides[1] * len(layers) * len(first.getbands())
                    # In 8 bits, each of the filter's weights is itself rounded to 22 bits.
                    weights = 7 * (old / new + 1)
                    passes.round(count, 0 if first.mode == "F" else LEVEL + weights / 2**22)
            slacks.append(passes.slack)
        bound.scale(passes.gain)
        bound.slack += max(slacks)
    return [layer.resize(size, FILTERS[resample]) for layer in layers]


@lru_cache(4096)
def _norm(old: int, new: int, resample: str, order: float) -> float:
    """Along one axis. Resizing the identity matrix gives the very weights that Pillow uses."""
    strips = (np.eye(min(_STRIP, old - i), old, i, np.float32) for i in range(0, old, _STRIP))
    columns = [Image.fromarray(rows).resize((new, len(rows)), FILTERS[resample]) for rows in strips]
    weights = np.concatenate([np.asarray(part, float) for part in columns]).T
    return float(np.linalg.norm(weights, order)) * (1 + FLOAT_STEP)
