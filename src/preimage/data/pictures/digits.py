"""A photo or scan of a digit, prepared as MNIST was: light ink on black, fitted and centred."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from preimage.data.pictures.bound import LEVEL, Bound

Pixels = NDArray[np.float32]

_WORKING_SIDE = 320
_BOX_SHARE = 20 / 28
_MIN_CONTRAST = 0.06
_DARK_BELOW = 128


def as_mnist_digit(image: Image.Image, size: tuple[int, int], bound: Bound) -> Image.Image:
    """`image` is in mode L or F. One of the model's size with a dark ground passes unchanged."""
    levels = np.asarray(image)
    median = np.median(levels) if image.size == size else np.nan
    if median < _DARK_BELOW:
        if bound.holds:
            # The median stays dark until the lighter half of the pixels has all turned light.
            lighter = np.sort(levels, axis=None)[levels.size // 2 :]
            bound.branch((_DARK_BELOW - lighter.astype(float)).clip(0) * LEVEL)
        return image
    # One faint speck takes an inverted digit to the ink finder, and a few mislead that.
    bound.drop()
    if image.mode == "F":
        image = Image.fromarray(levels := np.rint(levels).astype(np.uint8))
    if median == 255 and _is_centred(255 - levels.astype(np.float32)):
        return Image.fromarray(255 - levels)
    if max(image.size) > _WORKING_SIDE:
        scale = _WORKING_SIDE / max(image.size)
        width, height = (max(1, round(side * scale)) for side in image.size)
        image = image.resize((width, height), Image.Resampling.BOX)
    ink = _ink(np.divide(np.asarray(image), 255, dtype=np.float32))
    if not ink.any():
        return Image.new("L", size)
    return _centre(_crop_to_strokes(ink), size)


def _centre_of_mass(ink: Pixels) -> tuple[float, float]:
    total = max(float(ink.sum()), 1e-9)
    across, down = (float(ink.sum(a) @ np.arange(ink.shape[1 - a])) / total for a in (0, 1))
    return across, down


def _is_centred(ink: Pixels) -> bool:
    rows, columns = np.nonzero(ink)
    if not len(rows):
        return True
    extent = max((np.ptp(rows) + 1) / ink.shape[0], (np.ptp(columns) + 1) / ink.shape[1])
    offset = np.subtract(_centre_of_mass(ink), np.array(ink.shape[::-1]) / 2)
    return bool(abs(extent - _BOX_SHARE) < 0.08 and np.abs(offset).max() <= 1)


def _paper(grey: Pixels) -> Pixels:
    """The brightness of the bare paper: a smooth surface, fitted while ignoring the ink."""
    step = max(1, max(grey.shape) // 48)
    down, across = (np.vander(np.linspace(-1, 1, side), 4, increasing=True) for side in grey.shape)
    terms = np.einsum("yi,xj->yxij", down[::step], across[::step]).reshape(-1, 16)
    degree = np.add.outer(np.arange(4), np.arange(4)).ravel()
    values = grey[::step, ::step].ravel()
    residual = values - np.median(values)
    # Stiff surfaces come first, so that a large digit is set aside before one could bend to it.
    for most in (1, 1, 2, 2, 3, 3):
        bare = np.abs(residual) <= 3 * np.median(np.abs(residual)) + 0.01
        kept = terms[bare] * (degree <= most)
        weights = np.linalg.solve(kept.T @ kept + 1e-6 * np.eye(16), kept.T @ values[bare])
        residual = values - terms @ weights
    return (down @ weights.reshape(4, 4) @ across.T).astype(np.float32)


def _ink(grey: Pixels) -> Pixels:
    """How much ink covers each pixel, from 0 to 1, for dark ink on light or light on dark."""
    paper = _paper(grey)
    ink = grey - paper
    if (ink * ink * ink).sum() < 0:
        # Light falls on paper and ink alike, so the ink's darkness is a share of the paper's.
        ink = -ink / np.maximum(paper, 0.1)
    peak = float(ink.max())
    if peak < _MIN_CONTRAST:
        return np.zeros_like(grey)
    full = float(np.quantile(ink[ink > peak / 2], 0.75))
    grain = min(0.05 * full + 3 * float(np.median(np.abs(ink))), full / 2)
    return np.clip((ink - grain) / (full - grain), 0, 1)


def _crop_to_strokes(ink: Pixels) -> Pixels:
    """Cut out the digit, leaving behind specks, and shadows or table edges at the frame."""
    from scipy import ndimage  # Slow to import, and only photos need it.

    parts, count = ndimage.label(ink > 0.3, np.ones((3, 3)))
    masses = np.bincount(parts.ravel(), ink.ravel(), count + 1)
    masses[0] = 0
    at_frame = np.unique(np.concatenate([parts[[0, -1]].ravel(), parts[:, [0, -1]].ravel()]))
    inner = masses.copy()
    inner[at_frame] = 0
    if inner.max() > 0.2 * masses.max():
        masses = inner
    strokes = (masses >= 0.05 * masses.max())[parts]
    rows, columns = np.nonzero(strokes)
    box = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    cropped: Pixels = (ink * (strokes | (parts == 0)))[box]
    return _thicken(cropped)


def _thicken(ink: Pixels) -> Pixels:
    """Widen a fine pen's strokes, which would fade to nothing at the model's size."""
    from scipy import ndimage

    solid = ink > 0.4
    edge = sum(np.count_nonzero(np.diff(np.pad(solid, 1), axis=axis)) for axis in (0, 1))
    width, side = 2.5 * np.count_nonzero(solid) / max(edge, 1), max(ink.shape)
    margin = round((0.125 * side - width) / 2)
    if width > 0.07 * side or margin < 1:
        return ink
    reach = ndimage.distance_transform_edt(~np.pad(solid, margin))
    thick: Pixels = np.clip(margin + 1 - reach, 0, 1).astype(np.float32)
    return thick


def _centre(ink: Pixels, size: tuple[int, int]) -> Image.Image:
    scale = _BOX_SHARE * min(size[0] / ink.shape[1], size[1] / ink.shape[0])
    width, height = (max(1, round(side * scale)) for side in ink.shape[::-1])
    small = np.asarray(Image.fromarray(ink).resize((width, height), Image.Resampling.LANCZOS))
    small = np.clip(small * 1.1 / max(min(float(small.max()), 1), 1e-6), 0, 1)
    across, down = _centre_of_mass(small)
    canvas = Image.new("L", size)
    corner = (round(size[0] / 2 - across), round(size[1] / 2 - down))
    canvas.paste(Image.fromarray(np.rint(255 * small).astype(np.uint8)), corner)
    return canvas
