"""A caller's matrix of scores and its labels: their checks, and their rows in the types that the kernels take."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.cpu import cores
from gausscore_server.ops.gaussians import Array, refuse
from gausscore_server.ops.operands import working_type
from gausscore_server.ops.ranks import GRADE_RULE, MAX_GRADE
from gausscore_server.ops.steps import parts

_SLICE_CELLS = 1 << 21  # for each core
_ROW_CELLS = 128  # a row costs as much as this many more cells
_CONVERSION = 8  # how many times more a cell costs if NumPy must first convert it, on one core
_MOST_COLUMNS = 2**32 - 1  # they are counted in 32 bits
_NO_MARKS, _NO_COLUMNS = np.empty((0, 0), np.uint8), np.empty(0, np.int64)


class Cost(NamedTuple):
    """What a pass over a matrix takes."""

    time: int  # for each cell, where counting takes 1
    cell_bytes: int = 0  # of temporary arrays, for each cell
    row_values: int = 0  # the float64 values that it works out for each row


@dataclass(frozen=True)
class Matrix:
    """(B, N) scores. Their values, and those of the labels, are checked as they are read."""

    scores: Array
    labels: Array | None = None
    """(B, N) marks of 0 and 1, or (B,) columns of the positives. Without them the positive is column 0."""
    first_row: int = 0
    """Where these rows start in the caller's batch, for error messages."""
    is_graded: bool = False
    """Whether a mark may be any grade from 0 up. Every cell with a grade above 0 is a positive."""

    def __post_init__(self) -> None:
        shape, labels = self.scores.shape, self.labels
        if len(shape) != 2 or not self.scores.size:
            raise InvalidArgument(f"scores has shape {shape}; it must be (rows, columns), each 1 or more", "scores")
        if shape[1] > _MOST_COLUMNS:
            raise InvalidArgument(f"scores has {shape[1]:,} columns; the limit is {_MOST_COLUMNS:,}", "scores")
        if labels is not None and labels.shape not in (shape, shape[:1]):
            due = f"the scores' {shape} for marks of 0 and 1, or {shape[:1]} for the column of each row's positive"
            raise InvalidArgument(f"labels has shape {labels.shape}; it must be {due}", "labels")
        if labels is not None and labels.ndim == 1 and labels.dtype.kind != "i":
            found = "bool or uint8" if labels.dtype == np.uint8 else labels.dtype
            raise InvalidArgument(f"labels is a vector of {found}; column indices must be signed integers", "labels")

    @property
    def dtype(self) -> np.dtype[Any]:
        return working_type(self.scores)

    @property
    def marks(self) -> Array | None:
        return self.labels if self.labels is not None and self.labels.ndim == 2 else None

    def slices(self, cost: Cost) -> float:
        """About how many slices a pass takes."""
        rows, columns = self.scores.shape
        cell = cost.time / cores.count() + _CONVERSION * bool(self._converted_bytes())
        return float(rows * (columns * cell + _ROW_CELLS + 8 * cost.row_values) / _SLICE_CELLS)

    def parts(self, cost: Cost) -> Iterator[slice]:
        return parts(len(self.scores), self._slice_rows(cost))

    def working_bytes(self, cost: Cost) -> int:
        """The temporary arrays of one slice. A row is never split, so they grow with its length."""
        cell = 1 + self._converted_bytes() + cost.cell_bytes  # finding a bad value takes the first byte
        return self._slice_rows(cost) * int(self.scores.shape[1] * cell + 16 * cost.row_values)

    def read(self, rows: slice) -> tuple[Array, Array, Array]:
        """The scores, the marks and the positives' columns of some rows. The labels that are not given are empty."""
        scores = self.scores[rows].astype(self.dtype, copy=False)
        if self.labels is None:
            return scores, _NO_MARKS, _NO_COLUMNS
        labels = self.labels[rows]
        if labels.ndim == 2:
            marks = labels if labels.dtype == np.uint8 else self._positives(labels, rows.start).view(np.uint8)
            return scores, marks, _NO_COLUMNS
        rule = f"a column index must be from 0 to {scores.shape[1] - 1}"
        refuse(labels, (labels < 0) | (labels >= scores.shape[1]), "labels", rule, rows.start)
        return scores, _NO_MARKS, labels.astype(np.int64, copy=False)

    def refuse_row(self, row: int) -> None:
        """Raise for the first bad score or label in a row that a kernel has flagged, if there is one."""
        scores, place = self.scores[row : row + 1], self.first_row + row
        refuse(scores, ~(scores < np.inf), "scores", "scores must be finite, or -inf for padding", place)
        if self.marks is None:
            positive = np.zeros(scores.shape, bool)
            positive[0, 0 if self.labels is None else self.labels[row]] = True
        else:
            positive = self._positives(self.marks[row : row + 1], place)
        refuse(
            scores, np.isinf(scores, out=positive, where=positive), "scores", "only a negative can be padding", place
        )

    def _positives(self, marks: Array, first_row: int) -> Array:
        positive: Array = marks != 0
        if not self.is_graded:
            refuse(marks, positive != (marks == 1), "labels", "labels must be 0 or 1", first_row)
        elif not (marks.min() >= 0 and float(marks.max()) <= MAX_GRADE):
            refuse(marks, ~((marks >= 0) & (marks <= np.float64(MAX_GRADE))), "labels", GRADE_RULE, first_row)
        return positive

    def _slice_rows(self, cost: Cost) -> int:
        return max(1, min(len(self.scores), int(len(self.scores) / self.slices(cost))))

    def _converted_bytes(self) -> int:
        """For each cell, in the copies that `read` makes."""
        scores = 0 if self.scores.dtype == self.dtype else self.dtype.itemsize
        return scores + (0 if self.marks is None or self.marks.dtype == np.uint8 else 3)
