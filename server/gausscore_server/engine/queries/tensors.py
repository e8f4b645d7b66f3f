"""Calls on a caller's own tensors: which form of the mathematics each takes, its memory, and where it runs."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.cpu import gradients as cpu_gradients
from gausscore_server.kernels.interface import Backend
from gausscore_server.ops import comparing, gradients, losses, metrics, plain
from gausscore_server.ops.comparing import Scorer
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.gradients import Differentiator, Gradients, GradientSums
from gausscore_server.ops.losses import Loss, Objective
from gausscore_server.ops.matrix import Cost, Matrix
from gausscore_server.ops.operands import Comparison
from gausscore_server.ops.ranks import RowResults
from gausscore_server.ops.steps import Steps
from gausscore_server.ops.training import Batch, Step

T = TypeVar("T")
_SLICE_TERMS = 1 << 17  # in the slowest form of the mathematics
_LONG_ROW = 4  # a row that takes more slices than this goes to a worker thread
_plain = {"cpu": plain.NUMPY}


async def score(ticket: Ticket, backend: Backend, comparison: Comparison) -> Array:
    ticket.reserve_result(comparison.size * comparison.dtype.itemsize)
    ticket.reserve_working(comparing.working_bytes(comparison))
    scorer = await _scorer(ticket, backend, comparison)

    def steps() -> Steps[Array]:
        yield from comparison.check_defined()
        return (yield from scorer(comparison, None))

    return await _run(ticket, steps(), [comparison])


async def differentiate(
    ticket: Ticket, backend: Backend, comparison: Comparison, weights: Array, frozen: Collection[str]
) -> Gradients:
    """The gradients of the weighted sum of a comparison's scores."""

    def steps(sums: GradientSums) -> Steps[Gradients]:
        yield from comparison.check_defined()
        yield from sums.add(comparison, weights)
        return (yield from sums.finish())

    return await _run_with_gradients(ticket, backend, [comparison], frozen, steps)


async def train_step(
    ticket: Ticket,
    backend: Backend,
    batch: Batch,
    objective: Objective,
    ks: list[int],
    ties: str,
    frozen: Collection[str],
) -> Step:
    itemsize = batch.true.dtype.itemsize
    if (size := itemsize * sum(each.size for each in batch.corrupted.values())) > ticket.limits.max_result_bytes:
        limit = ticket.limits.cite("max_result_bytes")
        raise InvalidArgument(f"the scores of the negatives would take {size:,} bytes, over {limit}; split the batch")
    rows = (slice(0, batch.block_rows),)
    scoring = max(comparing.working_bytes(each.take(rows)) for each in batch.comparisons)
    ticket.reserve_working(scoring + batch.working_bytes)
    scorer = await _scorer(ticket, backend, batch.true)
    steps = partial(batch.step, objective, ks, ties, ticket.scheduler.pace, scorer, backend.is_host)
    return await _run_with_gradients(ticket, backend, batch.comparisons, frozen, steps)


async def take_loss(ticket: Ticket, matrix: Matrix, objective: Objective, gradient: bool, per_row: bool) -> Loss:
    ticket.reserve_result(matrix.dtype.itemsize * (matrix.scores.size * gradient + len(matrix.scores) * per_row))
    steps = losses.take_loss(matrix, objective, gradient=gradient, per_row=per_row, pace=ticket.scheduler.pace)
    return await _run_rows(ticket, steps, matrix, losses.cost(matrix, gradient))


async def measure(
    ticket: Ticket, matrix: Matrix, ks: list[int], ties: str, per_row: bool, row_metrics: bool
) -> Metrics:
    """`row_metrics` adds each row's value of every metric to the ranks that `per_row` asks for."""
    results, marks, positives = None, matrix.marks, 0
    if per_row:
        ticket.reserve_result(RowResults.row_bytes(ks, row_metrics) * len(matrix.scores))
        results = RowResults(len(matrix.scores), ks, row_metrics)
    if marks is not None:
        positives = min(marks.size, metrics.SLICE_POSITIVES)  # the most in a slice
        if marks.shape[1] > positives:
            positives = await ticket.offload(lambda: int(max(map(np.count_nonzero, marks))), marks.nbytes)
        ticket.reserve_working(metrics.POSITIVE_BYTES * positives)
    steps = metrics.measure(matrix, ks, ties, results, ticket.scheduler.pace, with_lists=True)
    is_long = metrics.is_long_row(positives, matrix.scores.shape[1])
    return await _run_rows(ticket, steps, matrix, metrics.cost(matrix, ks, ties), is_long)


async def _scorer(ticket: Ticket, backend: Backend, comparison: Comparison) -> Scorer:
    if comparison.dtype == np.float32:
        return partial(comparing.tuned_scores, backend, ticket.scheduler.pace)
    formulas = await _plain_on(ticket, backend)
    return lambda comparison, _: comparing.plain_scores(formulas, comparison)


async def _plain_on(ticket: Ticket, backend: Backend) -> plain.Plain:
    if backend.name not in _plain:
        _plain[backend.name] = await ticket.offload_steps(plain.on_gpu(backend.name))
    return _plain[backend.name]


async def _run_with_gradients(
    ticket: Ticket,
    backend: Backend,
    comparisons: Sequence[Comparison],
    frozen: Collection[str],
    steps: Callable[[GradientSums], Steps[T]],
) -> T:
    """Run work that takes gradients of these comparisons, in the fastest way that keeps them finite."""
    shapes, result = gradients.wanted(comparisons, frozen), comparisons[0].dtype
    ticket.reserve_result(sum(map(math.prod, shapes.values())) * result.itemsize)
    formulas = await _plain_on(ticket, backend)

    async def attempt(way: Differentiator, dtype: type[np.floating]) -> T:
        sums = GradientSums(way, np.dtype(dtype), shapes, result, ticket.scheduler.pace)
        return await _run(ticket, steps(sums), comparisons)

    if result == np.float32:
        try:
            return await attempt(cpu_gradients if backend.is_host else formulas, np.float32)
        except gradients.Overflow:
            pass  # a gradient may fit float32 though a value on the way to it does not
    return await attempt(formulas, np.float64)


async def _run(ticket: Ticket, steps: Steps[T], comparisons: Sequence[Comparison]) -> T:
    slices = sum(comparison.terms for comparison in comparisons) / _SLICE_TERMS
    result = await ticket.run(steps, slices)
    ticket.meters.pairs.inc(sum(comparison.size for comparison in comparisons))
    return result


async def _run_rows(ticket: Ticket, steps: Steps[T], matrix: Matrix, cost: Cost, is_long: bool = False) -> T:
    ticket.reserve_working(matrix.working_bytes(cost))
    slices = matrix.slices(cost)
    # A row is never split, so a long one would hold the compute thread.
    if is_long or slices > _LONG_ROW * len(matrix.scores):
        ticket.reserve_long_job()
        return await ticket.offload_steps(steps)
    return await ticket.run(steps, slices)
