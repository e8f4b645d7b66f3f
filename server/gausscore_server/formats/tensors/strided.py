"""Arrays that are read from a NumPy or torch file, or worked out from such arrays, a block of rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from gausscore_server.ops.gaussians import BFLOAT16, Array

_KEPT_TYPES = {np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")}


@dataclass(frozen=True)
class LazyTensor:
    """An array whose rows come from `read` when it is sliced."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[slice], Array]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows)


class StridedTensor:
    """Nothing is read until its rows are sliced. Integers and big-endian numbers come out as native floats.

    `open_file` gives a file of `size` bytes, in which the array starts at byte `start`. `strides` count elements.
    """

    def __init__(
        self,
        open_file: Callable[[], IO[bytes]],
        size: int,
        start: int,
        stored: np.dtype[Any],
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        self.shape, self._strides = tuple(map(int, shape)), tuple(map(int, strides))
        self._open_file, self._start, self._stored = open_file, start, stored
        self.dtype = stored if stored in _KEPT_TYPES else np.dtype(np.float32 if stored.itemsize <= 4 else np.float64)
        if len(shape) != len(strides) or min(start, *self.shape, *self._strides, 0) < 0:
            raise ValueError("a tensor has an impossible shape")
        if start + _extent(self.shape, self._strides) * stored.itemsize > size:
            raise ValueError("a tensor is larger than the data that the file holds for it")

    def __getitem__(self, rows: slice) -> Array:
        first, stop, _ = rows.indices(self.shape[0])
        rows_overlap = self._strides[0] < _extent(self.shape[1:], self._strides[1:])  # as in Fortran order
        values = self._whole[first:stop] if rows_overlap else self._read(first, stop)
        return np.ascontiguousarray(values, self.dtype)

    @cached_property
    def _file(self) -> Any:
        return self._open_file()

    @cached_property
    def _whole(self) -> Array:
        return self._read(0, self.shape[0])

    def _read(self, first: int, stop: int) -> Array:
        shape, width = (stop - first, *self.shape[1:]), self._stored.itemsize
        data = np.empty(_extent(shape, self._strides) * width, np.uint8)
        self._file.seek(self._start + first * self._strides[0] * width)
        if self._file.readinto(data) != len(data):
            raise EOFError("it ends before a tensor does")
        return np.ndarray(shape, self._stored, data, 0, [stride * width for stride in self._strides])


def dense_strides(shape: Sequence[int], by_column: bool) -> list[int]:
    """The strides of an array without gaps, in C order or in Fortran order."""
    return [math.prod(shape[:axis] if by_column else shape[axis + 1 :]) for axis in range(len(shape))]


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie between an array's first and its last, both included."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0
