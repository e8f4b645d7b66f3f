"""The host's side of each kernel: one upload, the launches with no wait between them, and one download."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE
from gausscore_server.kernels.cuda import scans
from gausscore_server.kernels.cuda.device import Device, upload
from gausscore_server.kernels.cuda.jit import Kernel
from gausscore_server.kernels.cuda.tiles import QUAD
from gausscore_server.kernels.interface import Floats, Ints, Queries, Rows

_NARROW_QUERIES = 2  # up to here, reading the table once a query costs less than a mostly empty wide tile
_FEWEST_BINS = 2048  # selecting among fewer keys would save less than a second step costs
_BLOCK: int = scans.BLOCK.value


def listed(rows: Rows) -> Ints:
    """The ids of `rows` or, for a run, one that the kernels may read and ignore."""
    return np.zeros(1, np.int64) if isinstance(rows, range) else rows


def as_quads(queries: Queries) -> Floats:
    """The queries as `tiles` reads them. Against a table's zeros, what fills the last quad changes no sum."""
    count, dimension = queries.mean.shape
    padded = np.empty((count, 3, dimension + -dimension % QUAD), np.float32)
    for part, (values, filler) in enumerate(((queries.mean, 0), (queries.a, queries.form != DISTANCE), (queries.w, 0))):
        padded[:, part, :dimension], padded[:, part, dimension:] = values, filler
    whole = padded.view(f"V{QUAD * padded.itemsize}")  # NumPy moves a quad as quickly as a float
    return whole.transpose(2, 0, 1).copy().view(np.float32)


def _send(device: Device, cells: torch.Tensor, queries: Queries, group: int, *arrays: NDArray[Any]) -> list[Any]:
    """The arguments that every kernel begins with, as a tuple, then `arrays` on the device."""
    operands, offsets, *sent = upload(device, as_quads(queries), queries.offset, *arrays)
    quads, height = cells.shape[:2]
    return [(cells, height, quads, operands, offsets, float(queries.factor), group, len(queries.offset)), *sent]


def _launch_pairs(device: Device, kernel: Kernel, form: int, size: int, *arguments: Any) -> None:
    tile = device.fit(scans.PAIRS, 1, size)
    device.launch(kernel, form, tile, tile.programs(1, size), *arguments, size)


def pairs(device: Device, cells: torch.Tensor, queries: Queries, group: int, owners: Ints, ids: Ints) -> Floats:
    """`Table.score_pairs`, for owners of one group size."""
    leading, *sent = _send(device, cells, queries, group, owners, ids)
    scores = cells.new_empty(len(ids))
    _launch_pairs(device, scans.score_pairs, queries.form, len(ids), *leading, *sent, scores)
    return scores.cpu().numpy()


class Scan:
    """At least one query, all of one group size, against at least one row. Each method is that of `Table`."""

    def __init__(self, device: Device, cells: torch.Tensor, queries: Queries, rows: Rows) -> None:
        self._device, self._cells, self._rows = device, cells, rows
        self._count, self._group = len(queries.offset), int(queries.group[0])
        narrow = self._count <= _NARROW_QUERIES or self._group == 1
        self._tile = device.fit(scans.NARROW if narrow else scans.WIDE, self._count, len(rows))
        self._width = self._count + -self._count % self._tile.queries
        self._padded = np.minimum(np.arange(self._width), self._count - 1)
        self._queries = queries.take(self._padded) if self._width > self._count else queries

    def scores(self) -> Floats:
        leading, ids, _ = self._send()
        scores = self._cells.new_empty((self._count, len(self._rows)))
        self._launch(leading, scans.SCORES, scores, ids, ids, ids, 1)
        return scores.cpu().numpy()

    def counts(self, thresholds: Floats) -> Ints:
        leading, ids, (sent, tally) = self._send(thresholds[self._padded], np.zeros((self._width, 2), np.int64))
        self._launch(leading, scans.COUNTS, sent, tally, ids, ids, 1)
        return tally.cpu().numpy().reshape(-1, 2)[: self._count]

    def best(self, k: int, limits: Ints, excluded: Ints) -> Ints:
        """Exactly k keys a query, for k up to the number of rows. `scans` tells how, and what `limits` holds."""
        rows = len(self._rows)
        blocks = -(-min(rows, max(2 * math.isqrt(k * rows), _FEWEST_BINS)) // _BLOCK)
        bins, depth = blocks * _BLOCK, -(-rows // (blocks * _BLOCK))
        leading, _, filters = self._send(limits[self._padded], excluded)
        tally = self._cells.new_full((self._width, bins), keys.NONE, dtype=torch.int64)
        self._launch(leading, scans.BEST, self._cells, tally, *filters, blocks)
        best, best_bins = tally[: self._count].topk(k, sorted=False)
        if depth > 1:
            found = tally.new_empty((self._count, k * depth))
            arguments = (*leading, *filters, best, best_bins, k, bins, depth, found)
            _launch_pairs(self._device, scans.rescan, self._queries.form, found.numel(), *arguments)
            best = found.topk(k, sorted=False).values
        return best.cpu().numpy()

    def _send(self, *arrays: NDArray[Any]) -> tuple[tuple[Any, ...], torch.Tensor, list[torch.Tensor]]:
        """The arguments that `scan` and `rescan` begin with, then the rows' ids and `arrays` on the device."""
        leading, ids, *sent = _send(self._device, self._cells, self._queries, self._group, listed(self._rows), *arrays)
        first = self._rows.start if isinstance(self._rows, range) else scans.LISTED.value
        return (*leading, ids, first, len(self._rows)), ids, sent

    def _launch(self, leading: tuple[Any, ...], reduction: Any, *trailing: Any) -> None:
        """Run `scan`. An array that this reduction never touches may be any of the right type."""
        programs = self._tile.programs(self._width, len(self._rows))
        arguments = (*leading, self._count, reduction.value, *trailing)
        self._device.launch(scans.scan, self._queries.form, self._tile, programs, *arguments)
