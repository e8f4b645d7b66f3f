"""A caller's matrix of scores and labels: its checks, and its rows in the types that the kernels take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.cpu import cores
from gausscore_server.ops.gaussians import Array, check_numbers, refuse
from gausscore_server.ops.operands import working_type
from gausscore_server.ops.steps import parts

_SLICE_CELLS = 1 << 21  # a core
_ROW_CELLS = 128  # a row costs as much as this many more cells
_CONVERSION = 4  # how many times more a cell costs if NumPy must first convert it, on one core
_MOST_COLUMNS = 2**32 - 1  # they are counted in 32 bits
_NO_LABELS = np.empty((0, 0), np.uint8)


@dataclass(frozen=True)
class Matrix:
    """(B, N) scores, and labels if column 0 is not the positive. Their values are checked as they are read."""

    scores: Array
    labels: Array | None = None

    def __post_init__(self) -> None:
        check_numbers(self.scores, "scores")
        shape = self.scores.shape
        if len(shape) != 2 or not self.scores.size:
            raise InvalidArgument(f"scores has shape {shape}; it must be (rows, columns), each 1 or more", "scores")
        if shape[1] > _MOST_COLUMNS:
            raise InvalidArgument(f"scores has {shape[1]:,} columns; the limit is {_MOST_COLUMNS:,}", "scores")
        if self.labels is not None:
            check_numbers(self.labels, "labels")
            if self.labels.shape != shape:
                raise InvalidArgument(f"labels has shape {self.labels.shape}; it must be the scores' {shape}", "labels")

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_type(self.scores)

    def slices(self, cost: int = 1) -> float:
        """How many slices it takes a kernel that is `cost` times as slow as counting."""
        ready = self.scores.dtype == self.dtype and (self.labels is None or self.labels.dtype == np.uint8)
        rows, columns = self.scores.shape
        share = cost / cores.count() + (0 if ready else _CONVERSION)
        return float(rows * (columns * share + _ROW_CELLS) / _SLICE_CELLS)

    def parts(self, cost: int = 1) -> Iterator[slice]:
        return parts(len(self.scores), int(len(self.scores) / self.slices(cost)))

    def read(self, rows: slice) -> tuple[Array, Array]:
        return self.scores[rows].astype(self.dtype, copy=False), self._marks(rows)

    def refuse_row(self, row: int) -> None:
        """Raise for the first bad score or label in a row that a kernel has flagged, if there is one."""
        scores = self.scores[row : row + 1].astype(self.dtype)
        refuse(scores, ~(scores < np.inf), "scores", "scores must be finite, or -inf for padding", row)
        positive = np.arange(scores.size) == 0 if self.labels is None else self._ones(slice(row, row + 1))
        refuse(scores, positive & np.isinf(scores), "scores", "only a negative can be padding", row)

    def _marks(self, rows: slice) -> Array:
        if self.labels is None:
            return _NO_LABELS
        return self.labels[rows] if self.labels.dtype == np.uint8 else self._ones(rows).view(np.uint8)

    def _ones(self, rows: slice) -> Array:
        assert self.labels is not None
        labels = self.labels[rows]
        ones: Array = labels == 1
        refuse(labels, ones != (labels != 0), "labels", "labels must be 0 or 1", rows.start)
        return ones
