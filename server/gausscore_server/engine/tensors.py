"""Calls on a caller's own tensors: which form of the mathematics each takes, and how it waits for the device."""

import asyncio
import importlib
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.engine.admission import Ticket
from gausscore_server.kernels.interface import Backend
from gausscore_server.ops import comparing, gradients, losses, metrics, slopes
from gausscore_server.ops.comparing import Plain
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.gradients import Differentiator, Gradients, Weighted
from gausscore_server.ops.losses import Loss, Objective
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.operands import Comparison, Operand
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import Steps, complete

T = TypeVar("T")
_ONLINE_TERMS = 1 << 17  # no form of the mathematics takes much over a slice for these
_LONG_ROW = 4  # slices; a row is never split
_torch: dict[str, tuple[Plain, Differentiator]] = {}


class Step(NamedTuple):
    loss: float
    metrics: Metrics
    gradients: Gradients


async def score(ticket: Ticket, backend: Backend, comparison: Comparison, table: int | None = None) -> Array:
    """A comparison's scores. `table` overrides the choice of the operand that the kernels scan."""
    count, online = math.prod(comparison.shape), comparison.terms <= _ONLINE_TERMS
    ticket.reserve_result(count * comparison.dtype.itemsize)
    if comparison.dtype == np.float64:
        plain = comparing.NUMPY if backend.name == "cpu" else (await _load_torch(backend))[0]
        steps = comparing.plain_scores(comparison, plain)
    elif online:
        steps = _deferred_scan(comparison, backend, table)
    else:
        steps = await asyncio.to_thread(comparing.tuned_scores, comparison, backend, table)
    scores = await ticket.run(steps, online=online)
    ticket.meters.pairs.inc(count)
    return scores


async def differentiate(ticket: Ticket, backend: Backend, weighted: Weighted, frozen: Collection[str]) -> Gradients:
    """The gradients of the sum of all weighted scores."""
    first = weighted[0][0]
    shapes = gradients.wanted([operand for comparison, _ in weighted for operand in comparison.operands], frozen)
    ticket.reserve_result(sum(map(math.prod, shapes.values())) * first.dtype.itemsize)
    online = sum(comparison.terms for comparison, _ in weighted) <= _ONLINE_TERMS

    def work(way: Differentiator, dtype: type[np.floating]) -> Steps[Gradients]:
        totals = {name: np.zeros(shape, first.dtype) for name, shape in shapes.items()}
        return (yield from gradients.accumulate(weighted, totals, way, np.dtype(dtype)))

    if first.dtype == np.float32:
        fused = backend.name == "cpu" and first.scoring.similarity in slopes.KINDS
        try:
            way = slopes.FUSED if fused else (await _load_torch(backend))[1]
            return await ticket.run(work(way, np.float32), online=online)
        except gradients.Overflow:
            pass  # a gradient may fit float32 though a step on the way to it does not
    return await ticket.run(work((await _load_torch(backend))[1], np.float64), online=online)


async def take_loss(ticket: Ticket, matrix: Matrix, objective: Objective, gradient: bool, per_row: bool) -> Loss:
    ticket.reserve_result(matrix.dtype.itemsize * (matrix.scores.size * gradient + len(matrix.scores) * per_row))
    steps = losses.take_loss(matrix, objective, gradient=gradient, per_row=per_row)
    return await _run_rows(ticket, steps, matrix, losses.cost(matrix))


async def measure(ticket: Ticket, matrix: Matrix, ks: list[int], ties: str, per_row: bool) -> Metrics:
    ticket.reserve_result(16 * len(matrix.scores) * per_row)
    return await _run_rows(ticket, metrics.measure(matrix, ks, ties, per_row), matrix, metrics.cost(matrix, ties))


async def train_step(
    ticket: Ticket,
    backend: Backend,
    scoring: Scoring,
    operands: Mapping[str, Operand],
    objective: Objective,
    ks: list[int],
    ties: str,
    frozen: Collection[str],
) -> Step:
    true, corrupted = _line_up(scoring, operands)
    gradients.wanted(list(operands.values()), frozen)
    rows, widths = true.shape[0], [1, *(comparison.shape[1] for comparison in corrupted.values())]
    ticket.reserve_result(rows * sum(widths) * true.dtype.itemsize)
    positives = await score(ticket, backend, true)
    columns = [positives]
    for side, comparison in corrupted.items():
        table = comparing.HEAD if side == "head" and "relation" in operands else None
        negatives = await score(ticket, backend, comparison, table)
        if table is not None:
            # Scanning heads rounds otherwise than scanning tails, and a negative equal to the true head must tie.
            np.copyto(negatives, positives, where=negatives == await score(ticket, backend, true, table))
        columns.append(negatives)
    small = rows * sum(widths) <= _ONLINE_TERMS
    matrix = Matrix(np.hstack(columns) if small else await asyncio.to_thread(np.hstack, columns))
    loss = await take_loss(ticket, matrix, objective, gradient=True, per_row=False)
    assert loss.gradient is not None
    weights = np.split(loss.gradient, np.cumsum(widths[:-1]), axis=1)
    weighted = list(zip([true, *corrupted.values()], weights, strict=True))
    measured = await measure(ticket, matrix, ks, ties, per_row=False)
    return Step(loss.mean, measured, await differentiate(ticket, backend, weighted, frozen))


def _line_up(scoring: Scoring, operands: Mapping[str, Operand]) -> tuple[Comparison, dict[str, Comparison]]:
    """The (B, 1) comparison of the true triples, and a (B, K) one for each side that has negatives."""
    rows = operands["head"].rows
    for name, operand in operands.items():
        if name.endswith("negatives"):
            fits = len(operand.rows) == 2 and operand.rows[0] in (1, *rows)
            due = "(B, K, d) for each row's own negatives, or (1, K, d) for shared ones"
        else:
            fits, due = len(rows) == 1 and operand.rows == rows, "(B, d)"
        if not fits:
            problem = f"{name} has shape {operand.sent_shapes[0]}; it must be {due}"
            raise InvalidArgument(f"{problem}, where head has {operands['head'].sent_shapes[0]}", name)
    true = {name: operands[name].seen_as((*rows, 1)) for name in ("head", "relation", "tail") if name in operands}
    corrupted = {
        side: Comparison.of(scoring, list({**true, side: negatives}.values()))
        for side in ("head", "tail")
        if (negatives := operands.get(f"{side}_negatives"))
    }
    if not corrupted:
        raise InvalidArgument("a training step needs head_negatives, tail_negatives or both")
    return Comparison.of(scoring, list(true.values())), corrupted


def _deferred_scan(comparison: Comparison, backend: Backend, table: int | None) -> Steps[Array]:
    """A scan whose table is so small that the compute thread may as well make it."""
    return (yield from comparing.tuned_scores(comparison, backend, table))


async def _run_rows(ticket: Ticket, steps: Steps[T], matrix: Matrix, cost: int) -> T:
    slices = matrix.slices(cost)
    if slices > _LONG_ROW * len(matrix.scores):
        return await asyncio.to_thread(complete, steps)
    return await ticket.run(steps, online=slices <= 1)


async def _load_torch(backend: Backend) -> tuple[Plain, Differentiator]:
    """Import torch on a worker thread, and only once a call needs it."""
    if backend.name not in _torch:
        _torch[backend.name] = await asyncio.to_thread(
            lambda: importlib.import_module("gausscore_server.ops.autograd").on(backend.name)
        )
    return _torch[backend.name]
