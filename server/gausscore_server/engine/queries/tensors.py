"""Calls on a caller's own tensors: which form of the mathematics each takes, and how it waits for the device."""

import asyncio
import ctypes
import math
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import numpy as np

from gausscore.metrics import Metrics
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Backend
from gausscore_server.ops import comparing, gradients, losses, metrics, slopes
from gausscore_server.ops.comparing import Plain, Scorer
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.gradients import Differentiator, Gradients, Weighted
from gausscore_server.ops.losses import Loss, Objective
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.operands import Comparison
from gausscore_server.ops.steps import Steps, complete
from gausscore_server.ops.training import Batch, Step

T = TypeVar("T")
_ONLINE_TERMS = 1 << 17  # no form of the mathematics takes much over a slice for these
_LONG_ROW = 4  # slices
_torch: dict[str, tuple[Plain, Differentiator]] = {}


async def score(ticket: Ticket, backend: Backend, comparison: Comparison) -> Array:
    ticket.reserve_result(comparison.size * comparison.dtype.itemsize)
    scorer = await _scorer(backend, comparison)
    return await _run(ticket, scorer(comparison, None), [comparison])


async def differentiate(
    ticket: Ticket, backend: Backend, comparison: Comparison, weights: Array, frozen: Collection[str]
) -> Gradients:
    """The gradients of the weighted sum of a comparison's scores."""
    return await _differentiating(ticket, backend, [comparison], frozen, lambda way: way([(comparison, weights)]))


async def train_step(ticket: Ticket, backend: Backend, batch: Batch, frozen: Collection[str]) -> Step:
    cells = sum(comparison.size for comparison in batch.comparisons)
    ticket.reserve_result(2 * cells * batch.true.dtype.itemsize)  # the scores, and the loss's gradient for them
    step = partial(batch.step, await _scorer(backend, batch.true))
    return await _differentiating(ticket, backend, batch.comparisons, frozen, step)


async def take_loss(ticket: Ticket, matrix: Matrix, objective: Objective, gradient: bool, per_row: bool) -> Loss:
    ticket.reserve_result(matrix.dtype.itemsize * (matrix.scores.size * gradient + len(matrix.scores) * per_row))
    steps = losses.take_loss(matrix, objective, gradient=gradient, per_row=per_row)
    return await _run_rows(ticket, steps, matrix, losses.cost(matrix))


async def measure(ticket: Ticket, matrix: Matrix, ks: list[int], ties: str, per_row: bool) -> Metrics:
    ticket.reserve_result(16 * len(matrix.scores) * per_row)
    return await _run_rows(ticket, metrics.measure(matrix, ks, ties, per_row), matrix, metrics.cost(matrix, ties))


async def _scorer(backend: Backend, comparison: Comparison) -> Scorer:
    if comparison.dtype == np.float32:
        return partial(comparing.tuned_scores, backend)
    plain = comparing.NUMPY if backend.name == "cpu" else (await _load_torch(backend))[0]
    return lambda comparison, _: comparing.plain_scores(plain, comparison)


async def _differentiating(
    ticket: Ticket,
    backend: Backend,
    comparisons: Sequence[Comparison],
    frozen: Collection[str],
    work: Callable[[Callable[[Weighted], Steps[Gradients]]], Steps[T]],
) -> T:
    """Run work that takes gradients of these comparisons, in the fastest way that keeps them finite."""
    shapes, first = gradients.wanted(comparisons, frozen), comparisons[0]
    ticket.reserve_result(sum(map(math.prod, shapes.values())) * first.dtype.itemsize)

    async def attempt(way: Differentiator, dtype: type[np.floating]) -> T:
        return await _run(ticket, work(partial(gradients.accumulate, way, np.dtype(dtype), shapes)), comparisons)

    if first.dtype == np.float32:
        fused = backend.name == "cpu" and first.scoring.similarity in slopes.KINDS
        try:
            return await attempt(slopes.FUSED if fused else (await _load_torch(backend))[1], np.float32)
        except gradients.Overflow:
            pass  # a gradient may fit float32 though a step on the way to it does not
    return await attempt((await _load_torch(backend))[1], np.float64)


async def _run(ticket: Ticket, steps: Steps[T], comparisons: Sequence[Comparison]) -> T:
    result = await ticket.run(steps, online=sum(comparison.terms for comparison in comparisons) <= _ONLINE_TERMS)
    ticket.meters.pairs.inc(sum(comparison.size for comparison in comparisons))
    return result


async def _run_rows(ticket: Ticket, steps: Steps[T], matrix: Matrix, cost: int) -> T:
    slices = matrix.slices(cost)
    if slices > _LONG_ROW * len(matrix.scores):  # a row is never split, so such a one would hold up other calls
        ticket.reserve_long_job()
        return await asyncio.to_thread(complete, steps)
    return await ticket.run(steps, online=slices <= 1)


async def _load_torch(backend: Backend) -> tuple[Plain, Differentiator]:
    """Import torch on a worker thread, and only once a call needs it."""
    if backend.name not in _torch:
        _torch[backend.name] = await asyncio.to_thread(_import_torch, backend.name)
    return _torch[backend.name]


def _import_torch(device: str) -> tuple[Plain, Differentiator]:
    # An import holds the GIL while the system loads torch's large library, which would stop every other call.
    # A foreign call releases it. If this one fails, the import loads the library as usual.
    if (spec := find_spec("torch")) and spec.origin:
        for name, scope in (("global_deps", os.RTLD_GLOBAL), ("cpu", os.RTLD_LOCAL)):  # as torch itself loads them
            ctypes.CDLL(None).dlopen(
                bytes(Path(spec.origin).parent / "lib" / f"libtorch_{name}.so"), os.RTLD_NOW | scope
            )
    from gausscore_server.ops import autograd

    return autograd.on(device)
