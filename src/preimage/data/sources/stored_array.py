"""An array in a file, which is read in blocks and so may be larger than memory."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from preimage.data.limits import MAX_LABELS, check_size
from preimage.data.sources.arrays import Array, LabelledImages
from preimage.errors import Error, first_line, require

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]
"""The shape, whether the order is Fortran's, and the type."""

_BLOCK_BYTES = 1 << 23


@dataclass(frozen=True)
class StoredArray:
    source: object
    open: Callable[[], AbstractContextManager[Any]]
    read_header: Callable[[IO[bytes]], Header]

    def labelled(self, labels: "StoredArray") -> LabelledImages:
        """These images, with their `labels`."""
        count = len(self)
        return LabelledImages(self.source, labels.take(), count, self.take, self.peak)

    def __len__(self) -> int:
        with self._opened() as (_, (shape, _, _)):
            return shape[0]

    def take(self, rows: Array | None = None) -> Array:
        """The entries at the ascending positions `rows`, or all."""
        with self._opened() as (file, header):
            shape, is_fortran, dtype = header
            rows = np.arange(shape[0]) if rows is None else rows
            check_size((1, len(rows), *shape[1:]), self.source)
            taken = np.empty((len(rows), math.prod(shape[1:])), dtype)
            for start, block in self._blocks(file, header, None if is_fortran else rows):
                if is_fortran:
                    taken[:, start : start + len(block)] = block[:, rows].T
                else:
                    first, last = np.searchsorted(rows, [start, start + len(block)])
                    taken[first:last] = block[rows[first:last] - start]
        return taken.reshape(len(rows), *shape[1:], order="F" if is_fortran else "C")

    def peak(self) -> float:
        with self._opened() as (file, header):
            return max(float(block.max()) for _, block in self._blocks(file, header, None))

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], Header]]:
        try:
            with self.open() as file:
                header = shape, _, dtype = self.read_header(file)
                require(
                    not dtype.hasobject,
                    f"{self.source} is pickled, and so unsafe: save plain arrays",
                )
                require(
                    shape and min(shape) > 0 and 0 < dtype.itemsize <= 4096,
                    f"{self.source} holds no images or labels",
                )
                check_size(shape[:1], self.source, MAX_LABELS)
                check_size((1, *shape[1:]), self.source)
                yield file, header
        except Error:
            raise
        except Exception as error:  # A damaged file fails in gzip, zipfile or NumPy, in many ways.
            raise Error(f"cannot read {self.source}: {first_line(error)}") from error

    def _blocks(
        self, file: IO[bytes], header: Header, rows: Array | None
    ) -> Iterator[tuple[int, Array]]:
        """Runs of the file's lines, each with its start. Runs without any of `rows` are skipped."""
        shape, is_fortran, dtype = header
        lines, width = (shape[0], math.prod(shape[1:]))[:: -1 if is_fortran else 1]
        step = max(1, _BLOCK_BYTES // (width * dtype.itemsize))
        promise = f"{self.source} is damaged: its header promises {lines * width:,} values"
        for start in range(0, lines, step):
            size = min(step, lines - start) * width * dtype.itemsize
            is_wanted = rows is None or np.ptp(np.searchsorted(rows, [start, start + step]))
            if not is_wanted and start + step < lines:
                file.seek(size, os.SEEK_CUR)
                continue
            require(len(content := file.read(size)) == size, f"{promise}, but fewer follow")
            yield start, np.frombuffer(content, dtype).reshape(-1, width)
        # An archive's checksum is only compared at its end.
        require(not file.read(1), f"{promise}, but more follow")
