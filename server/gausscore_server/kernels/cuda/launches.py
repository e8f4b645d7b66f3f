"""The host's side of each kernel: one upload, the launches with no wait between them, and one download."""

import math
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import torch
from numba import float32
from numpy.typing import NDArray

from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE
from gausscore_server.kernels.cuda import counting, preparing, scans
from gausscore_server.kernels.cuda.device import Device, download, upload
from gausscore_server.kernels.cuda.jit import Kernel
from gausscore_server.kernels.cuda.tiles import QUAD
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries, QueryRows, Rows
from gausscore_server.kernels.jit import kernel, reads, writes

if TYPE_CHECKING:
    from gausscore_server.kernels.cuda.backend import CudaTable

Allowed: TypeAlias = torch.Tensor | None
"""The words of a mask on the device, or None for all rows."""

_NARROW_QUERIES = 8  # up to here, reading the table once a query costs less than a mostly empty wide tile
_FEWEST_BINS = 2048  # selecting among fewer keys would save less than a second step costs
_BLOCK: int = scans.BLOCK.value
_NO_IDS = np.zeros(1, np.int64)
_ALL_ROWS = np.full(2, -1, np.int32)


def listed(rows: Rows) -> Ints:
    """The ids of `rows` or, for a run, one that the kernels may read and ignore."""
    return _NO_IDS if isinstance(rows, range) else rows


def as_quads(queries: Queries) -> Floats:
    """The queries as `tiles` reads them. Against a table's zeros, what fills the last quad changes no sum."""
    count, dimension = queries.mean.shape
    quads = np.empty((-(-dimension // QUAD), count, 3, QUAD), np.float32)
    quads[-1] = np.array([[0], [queries.form != DISTANCE], [0]], np.float32)
    _interleave(queries.mean, queries.a, queries.w, quads)
    return quads


@kernel(*[reads(float32, 2)] * 3, writes(float32, 4))
def _interleave(mean: Floats, a: Floats, w: Floats, quads: Floats) -> None:
    for quad, cells in enumerate(quads):
        for q in range(len(mean)):
            for j in range(min(QUAD, mean.shape[1] - QUAD * quad)):
                at = q, np.uint64(QUAD * quad + j)
                cells[q, 0, j], cells[q, 1, j], cells[q, 2, j] = mean[at], a[at], w[at]


def _padding(device: Device, count: int) -> tuple[slice | Ints, int]:
    """The places of so many queries, with the last repeated to fill whole tiles; and how many places that is."""
    tile = scans.NARROW if count <= _NARROW_QUERIES else scans.WIDE
    width = count + -count % device.fit(tile, count, 1).queries
    return np.arange(width).clip(max=count - 1) if width > count else slice(None), width


class ResidentQueries(Queries):
    """Queries that were prepared on the device, where their operands and offsets still are."""

    on_device: tuple[torch.Tensor, torch.Tensor] | None = None


def prepare(device: Device, queries: QueryRows) -> Queries:
    """`DeviceTable.prepare`, for at least one query."""
    count, dimension = len(queries.first.rows), queries.extent.shape[-1]
    padded, width = _padding(device, count)
    extent, *rows = upload(device, queries.extent, queries.first.rows[padded], queries.second.rows[padded])
    copy = extent.new_empty(width * (3 * dimension + 2))
    on_device, host = _launch_prepare(device, queries, extent, rows, copy), download(copy)
    parts, (offset, group) = host[2 * width :].reshape(3, width, dimension), host[: 2 * width].reshape(2, width)
    fields = *parts[:, :count], offset[:count], group[:count].astype(np.int64)
    prepared = ResidentQueries(queries.recipe.form, queries.recipe.factor, *fields)
    prepared.on_device = on_device
    return prepared


def prepare_and_score(device: Device, cells: torch.Tensor, queries: QueryRows, owners: Ints, ids: Ints) -> Floats:
    """`DeviceTable.score_pairs`, for at least one pair. Only ids go up, and only scores come down.

    All queries take the steps of group 1, which suit any. That costs little, as scattered pairs wait for memory.
    """
    extent, *rows, sent_owners, sent_ids = upload(
        device, queries.extent, queries.first.rows, queries.second.rows, owners, ids
    )
    recipe, scores, tile = queries.recipe, cells.new_empty(len(ids)), device.fit(scans.PAIRS, 1, len(ids))
    prepared = *_launch_prepare(device, queries, extent, rows, None), recipe.factor, 1, len(rows[0])
    arguments = cells, cells.shape[1], len(cells), *prepared, sent_owners, sent_ids, scores, len(ids)
    device.launch(scans.score_pairs, recipe.form, tile, tile.programs(1, len(ids)), *arguments)
    return download(scores)


def _launch_prepare(
    device: Device, queries: QueryRows, extent: torch.Tensor, rows: list[torch.Tensor], copy: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands and the offsets that the scans read. `preparing.prepare` says what goes into `copy`."""
    first, second = (cast("CudaTable", located.table).cells for located in (queries.first, queries.second))
    count, tile = len(rows[0]), device.fit(preparing.TILE, len(rows[0]), preparing.TILE.lanes)
    operands, offsets = first.new_empty(len(first) * count * 3 * QUAD), first.new_empty(count)
    recipe, dimension = queries.recipe, queries.extent.shape[-1]
    sources = first, first.shape[1], rows[0], second, second.shape[1], rows[1], count, dimension, extent
    rule = recipe.rule, recipe.form, recipe.sign, recipe.factor, dimension * recipe.constant
    outputs = operands, offsets, *((offsets, 0) if copy is None else (copy, count))
    device.launch(preparing.prepare, counting.ANY_FORM, tile, tile.programs(count, 1), *sources, *rule, *outputs)
    return operands, offsets


class Batch:
    """At least one query, all of one group size. They go to the device with their first launch, and stay there.

    Each method is that of `Scan`, for at least one row.
    """

    def __init__(self, device: Device, cells: torch.Tensor, queries: Queries, excluded: Lists) -> None:
        self._device, self._cells, self.queries, self.excluded = device, cells, queries, excluded
        self._count, self.group = len(queries.offset), int(queries.group[0])
        self._tile = scans.NARROW if self._count <= _NARROW_QUERIES or self.group == 1 else scans.WIDE
        self._padded, self._width = _padding(device, self._count)
        self.leading: tuple[Any, ...] = ()  # the arguments that every kernel begins with, once they have been sent

    def pairs(self, owners: Ints, ids: Ints) -> Floats:
        return self.score_sent_pairs(*self.send(owners, ids)).cpu().numpy()

    def score_sent_pairs(self, owners: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`pairs`, from and to vectors on the device. `send` must have been called."""
        scores = self._cells.new_empty(len(ids))
        self._launch_pairs(scans.score_pairs, len(ids), owners.contiguous(), ids.contiguous(), scores)
        return scores

    def scores(self, rows: Rows) -> Floats:
        (ids,), scores = self.send(listed(rows)), self._cells.new_empty((self._count, len(rows)))
        self._scan(rows, (ids, *self._run(rows, None)), scans.SCORES, scores, ids, ids, ids, 1)
        return download(scores)

    def counts(self, rows: Rows, thresholds: Floats, allowed: Allowed) -> Ints:
        ids, sent, tally = self.send(listed(rows), thresholds[self._padded], np.zeros((self._width, 2), np.int64))
        self._scan(rows, (ids, *self._run(rows, allowed)), scans.COUNTS, sent, tally, ids, ids, 1)
        return tally.cpu().numpy().reshape(-1, 2)[: self._count]

    def counts_each(self, rows: Rows, spans: Ints, thresholds: Floats) -> Ints:
        """`spans` is where each query's thresholds start and stop. `thresholds.accumulate` finishes the result."""
        ids, *sent, tally = self.send(listed(rows), spans, thresholds, np.zeros(2 * len(thresholds), np.int64))
        most = max(1, counting.BLOCK_SCORES // self._count)
        scores = self._cells.new_empty(self._count * min(most, len(rows)))
        for start in range(0, len(rows), most):
            some = rows[start : start + most]
            source = ids if isinstance(rows, range) else ids[start:], *self._run(some, None)
            self._scan(some, source, scans.SCORES, scores, ids, ids, ids, 1)
            tile = self._device.fit(counting.ROW, 1, len(some))
            programs, arguments = tile.programs(self._count, len(some)), (scores, len(some), *sent, *tally.chunk(2))
            self._device.launch(counting.count_each, counting.ANY_FORM, tile, programs, *arguments)
        return tally.cpu().numpy().reshape(2, -1)

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Allowed, names: Ints | None = None) -> Ints:
        """Exactly k packed keys for each query, for k up to the number of rows. `scans` explains the two steps."""
        blocks = -(-min(len(rows), max(2 * math.isqrt(k * len(rows)), _FEWEST_BINS)) // _BLOCK)
        bins, depth = blocks * _BLOCK, -(-len(rows) // (blocks * _BLOCK))
        listing = listed(rows) if names is None else np.concatenate([rows, names])
        ids, limits = self.send(listing, self.limits(floors)[self._padded])
        source, filters = (ids, *self._run(rows, allowed, names is not None)), (limits, self.excluded_ids)
        tally = self._cells.new_full((self._width, bins), keys.NONE, dtype=torch.int64)
        self._scan(rows, source, scans.BEST, self._cells, tally, *filters, blocks)
        best, best_bins = tally[: self._count].topk(k, sorted=False)
        if depth > 1:
            found = tally.new_empty((self._count, k * depth))
            arguments = (*source, *filters, best, best_bins, k, bins, depth, found)
            self._launch_pairs(scans.rescan, found.numel(), *arguments)
            best = found.topk(k, sorted=False).values
        return best.cpu().numpy()

    def limits(self, floors: Ints) -> Ints:
        """As `scans.allowed_keys` reads them."""
        return np.array([floors, self.excluded.offsets[:-1], self.excluded.offsets[1:]]).T

    def mask(self, allowed: Allowed) -> tuple[torch.Tensor, int]:
        """A kernel's arguments `allowed` and `masked`."""
        return (self.all_rows, 0) if allowed is None else (allowed, 1)

    def send(self, *arrays: NDArray[Any]) -> list[torch.Tensor]:
        """Upload arrays. The first call also sends the excluded ids, and the queries unless they are there."""
        if self.leading:
            return upload(self._device, *arrays)
        queries, (quads, height), arrays = self.queries, self._cells.shape[:2], (self.excluded.ids, _ALL_ROWS, *arrays)
        if isinstance(queries, ResidentQueries) and queries.on_device:
            sent = [*queries.on_device, *upload(self._device, *arrays)]
        else:
            queries = queries.take(self._padded)
            sent = upload(self._device, as_quads(queries), queries.offset, *arrays)
        operands, offsets, self.excluded_ids, self.all_rows, *sent = sent
        self.leading = (self._cells, height, quads, operands, offsets, float(queries.factor), self.group, self._width)
        return sent

    def _run(self, rows: Rows, allowed: Allowed, is_named: bool = False) -> tuple[Any, ...]:
        """The arguments that follow `ids`, and say which rows to scan."""
        first = rows.start if isinstance(rows, range) else int(scans.LISTED.value)
        return first, len(rows), *self.mask(allowed), len(rows) * is_named

    def _scan(self, rows: Rows, source: tuple[Any, ...], reduction: Any, *trailing: Any) -> None:
        """An array that this reduction never touches may be any of the right type."""
        tile = self._device.fit(self._tile, self._count, len(rows))
        arguments = (*self.leading, *source, self._count, reduction.value, *trailing)
        self._device.launch(scans.scan, self.queries.form, tile, tile.programs(self._width, len(rows)), *arguments)

    def _launch_pairs(self, kernel: Kernel, size: int, *arguments: Any) -> None:
        tile = self._device.fit(scans.PAIRS, 1, size)
        self._device.launch(kernel, self.queries.form, tile, tile.programs(1, size), *self.leading, *arguments, size)
