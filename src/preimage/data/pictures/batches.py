"""Many pictures at once: their typical shape, their depth, and their preparation in threads."""

import os
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from preimage.data.pictures import decoder, depth
from preimage.data.pictures.bound import Bound
from preimage.data.pictures.preparation import Picture, Preparation
from preimage.errors import Error

_SHAPE_SAMPLE, _SHAPE_SIDE = 60, 400
_FILES_A_TASK = 16
# Threads pay off only while Pillow decodes; on smaller files they just fight over the GIL.
_THREADED_BYTES = 20_000


class Prepared(NamedTuple):
    picture: Picture
    pixels: NDArray[np.float32] | Error
    bound: Bound


def _opened(picture: Picture, side: int) -> Image.Image:
    return picture if isinstance(picture, Image.Image) else decoder.open_image(picture, side)


def typical_shape(pictures: Sequence[Picture]) -> tuple[int, int, int]:
    """The median size of a sample of the pictures, in colour if any of them has colour."""
    sizes, has_colour = [], False
    for picture in pictures[:: max(1, len(pictures) // _SHAPE_SAMPLE)]:
        with decoder.decoding(picture):
            image = ImageOps.exif_transpose(_opened(picture, _SHAPE_SIDE))
            sizes.append(image.size[::-1])
            if not has_colour and Image.getmodebase(image.mode) != "L":
                pixels = np.asarray(image.convert("RGB"))
                # A file may hold grey in a colour format, but a PIL image is taken at its word.
                has_colour = isinstance(picture, Image.Image) or (pixels != pixels[..., :1]).any()
    height, width = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    return 3 if has_colour else 1, height, width


def deep_peak(pictures: Iterable[Picture]) -> float:
    """The largest value in the pictures of over 8 bits that do not state their depth."""
    peak = 0.0
    for picture in pictures:
        with decoder.decoding(picture):
            samples = depth.deep_samples(image := _opened(picture, 1))
            if samples is not None and not depth.stated_bits(image, samples, Bound()):
                peak = max(peak, float(samples.max()))
        if peak > depth.FULL_DEPTH_ABOVE:
            break
    return peak


def prepare_each(
    pictures: Iterable[Picture], preparation: Preparation, order: float | None = None
) -> Iterator[Prepared]:
    """Each picture's pixels or its error, in order, with its bound in the norm of that `order`."""

    def prepare(picture: Picture) -> Prepared:
        bound = Bound(order)
        try:
            return Prepared(picture, preparation.pixels(picture, bound), bound)
        except Error as error:
            is_named = isinstance(picture, Image.Image) or str(picture) in str(error)
            return Prepared(picture, error if is_named else Error(f"{picture}: {error}"), bound)

    def prepare_all(group: list[Picture]) -> list[Prepared]:
        return [prepare(picture) for picture in group]

    pictures, workers = iter(pictures), min(8, os.cpu_count() or 1)
    pending: deque[Future[list[Prepared]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while group := list(islice(pictures, _FILES_A_TASK)):
            if pending or _is_large_file(group[0]):
                pending.append(pool.submit(prepare_all, group))
            else:
                yield from prepare_all(group)
            if len(pending) > workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _is_large_file(picture: Picture) -> bool:
    if isinstance(picture, Image.Image) or not os.path.isfile(picture):
        return False
    return os.path.getsize(picture) > _THREADED_BYTES
