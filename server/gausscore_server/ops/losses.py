"""The BPR or InfoNCE loss of a matrix of scores, and its gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.cpu.row_losses import row_losses
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.matrix import Cost, Matrix
from gausscore_server.ops.steps import Steps, pause

_LOWEST, _HIGHEST = 1e-30, 1e30  # 1/τ must fit float32


@dataclass(frozen=True)
class Objective:
    """A loss with its options."""

    kind: str
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not _LOWEST <= self.temperature <= _HIGHEST:
            rule = f"it must be positive, from {_LOWEST:g} to {_HIGHEST:g}"
            raise InvalidArgument(f"temperature is {self.temperature}; {rule}", "temperature")


class Loss(NamedTuple):
    mean: float
    rows: Array | None  # (B,)
    gradient: Array | None  # (B, 1 + K)


def cost(matrix: Matrix, gradient: bool) -> Cost:
    """The kernel always writes a gradient, which is a temporary array if the caller wants none."""
    return Cost(3 if matrix.dtype == np.float32 else 16, 0 if gradient else matrix.dtype.itemsize, 1)


def take_loss(
    matrix: Matrix,
    objective: Objective,
    *,
    gradient: bool,
    per_row: bool = False,
    batch_rows: int | None = None,
    pace: Pace = FULL_PACE,
) -> Steps[Loss]:
    """The mean loss and its gradient. With `per_row`, also each row's loss, and the gradient is each row's own.

    If the matrix is part of a batch with `batch_rows` rows, the result is what it adds to that batch's mean.
    """
    (count, columns), dtype = matrix.scores.shape, matrix.dtype
    if columns < 2:
        raise InvalidArgument("scores has 1 column; a loss needs a positive and at least one negative", "scores")
    each, gradients = np.empty(count if per_row else 0, dtype), np.empty((count if gradient else 0, columns), dtype)
    mean, count = 0.0, batch_rows or count
    options = objective.kind == "bpr", objective.temperature, 1.0 if per_row else 1 / count
    for rows in matrix.parts(cost(matrix, gradient)):
        yield from pause(rows)
        values = np.empty(rows.stop - rows.start)
        out = gradients[rows] if gradient else np.empty((len(values), columns), dtype)
        row_losses(*matrix.read(rows), *options, values, out, pace=pace)
        if not (fits := values <= np.finfo(dtype).max).all():
            _refuse(matrix, rows.start + int(fits.argmin()))
        mean += float((values / count).sum())
        if per_row:
            each[rows] = values
    return Loss(mean, each if per_row else None, gradients if gradient else None)


def _refuse(matrix: Matrix, row: int) -> None:
    matrix.refuse_row(row)
    if matrix.marks is not None and (marks := np.count_nonzero(matrix.marks[row])) != 1:
        raise InvalidArgument(f"labels[{row}] marks {marks} positives; a loss needs exactly one", "labels", (row,))
    row += matrix.first_row
    problem = f"the loss of scores[{row}] overflows {matrix.dtype}"
    raise InvalidArgument(f"{problem}; rescale the scores or raise the temperature", "scores", (row,))
