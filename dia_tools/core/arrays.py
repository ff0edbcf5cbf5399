"""Type aliases for arrays, shapes and slices."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
type Shape = tuple[int, int]  # rows, columns
type Box = tuple[slice, slice]  # rows, columns
