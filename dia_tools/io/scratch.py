"""Temporary on-disk storage of planes, for more frames than fit in memory."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.io.streams import open_temporary_file


@dataclass(frozen=True)
class StoredPlane:
    """A plane on disk. Rows are read, not mapped, since mapped pages count as resident memory."""

    descriptor: int
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((stop - start, self.shape[1]), self.dtype)
        os.preadv(self.descriptor, [values.data], self.offset + start * values.strides[0])
        return values


@contextmanager
def open_scratch_file() -> Iterator[Callable[[Array], StoredPlane]]:
    """Yield a thread-safe function that writes a plane to an anonymous temporary file."""
    lock = threading.Lock()
    with open_temporary_file() as file:

        def store_plane(values: Array) -> StoredPlane:
            with lock:
                offset = file.tell()
                file.write(np.ascontiguousarray(values).data)
                file.flush()
            return StoredPlane(file.fileno(), offset, values.shape, values.dtype)

        yield store_plane
