"""The GPU's `Sieve`. Queries go up once for all the slices of their scan, and only answers come down."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gausscore_server.kernels import keys
from gausscore_server.kernels.codes import ROW_TERMS
from gausscore_server.kernels.cuda import scans, sifts
from gausscore_server.kernels.cuda.device import Device, upload
from gausscore_server.kernels.cuda.jit import ALIGNMENT
from gausscore_server.kernels.cuda.launches import as_quads, limits_of
from gausscore_server.kernels.interface import Floats, Ints, Lists, Probes, Queries, Table

# A query gives up if it leaves more than _GRACE rows and one in _SHARE. A scattered pair is bound by memory,
# and costs about a dozen of a scan's.
_GRACE, _SHARE = 16, 24
_SEED = 4  # times √(k·rows) are scanned directly for a first threshold, which balances their cost with the rescoring's
_ALIGNMENT, _DEPTH, _WORD = ALIGNMENT.value, sifts.DEPTH.value, sifts.WORD.value


class Sifted(NamedTuple):
    answers: Ints  # as the table's method gives them, but for the queries that gave up
    gave_up: Ints  # the queries that left too many rows in doubt: their counts mean nothing, and their keys are NONE


class CudaSieve:
    """Codes row by row, each padded to the widest load."""

    gain = 4

    def __init__(self, table: Table, device: Device, cells: torch.Tensor, features: int) -> None:
        self.table, self.device, self.cells = table, device, cells
        count, length = cells.shape[1], features + -features % _ALIGNMENT
        count += device.fit(sifts.MANY, 1, count + _WORD).rows  # for the last tile to read
        if 2 * count * length > device.memory()[1]:
            raise MemoryError
        with device.loading():
            self.codes = cells.new_zeros((count, length), dtype=torch.int8)
            self.terms = cells.new_zeros((count, ROW_TERMS))

    def write(self, first: int, codes: NDArray[np.int8], terms: Floats) -> None:
        rows = slice(first, first + len(codes))
        with self.device.loading():
            sent_codes, sent_terms = upload(self.device, codes, terms.T)
            self.codes[rows, : codes.shape[1]] = sent_codes.view(codes.shape)
            self.terms[rows] = sent_terms.view(-1, ROW_TERMS)

    def load(self, queries: Queries, probes: Probes) -> "CudaSifter":
        return CudaSifter(self, queries, probes)


class CudaSifter:
    def __init__(self, sieve: CudaSieve, queries: Queries, probes: Probes) -> None:
        self._device, self._form, self._count = sieve.device, queries.form, len(queries.offset)
        self._table, self._queries, halves = sieve.table, queries, _halves(probes.weights)
        with self._device.scanning():
            weights, terms, operands, offsets, groups = upload(
                self._device, halves, probes.terms, as_quads(queries), queries.offset, queries.group
            )
        (quads, height), pitch = sieve.cells.shape[:2], sieve.codes.shape[1] // _ALIGNMENT
        self._coarse = (sieve.codes, sieve.terms, pitch, weights, terms, self._count, halves.shape[2] // _DEPTH)
        self._exact = (sieve.cells, height, quads, operands, offsets, float(queries.factor), groups, self._count)

    def count(self, rows: range, thresholds: Floats) -> Ints:
        counts, rest = self.sift_counts(rows, thresholds)
        if len(rest):
            counts[rest] = self._table.count(self._queries.take(rest), rows, thresholds[rest])
        return counts

    def best(self, rows: range, k: int, floors: Ints, excluded: Lists) -> Ints:
        found = []
        if floors.min() == keys.NONE:
            seed = _SEED * math.isqrt(k * len(rows))
            found.append(self._table.best(self._queries, rows[:seed], k, floors, excluded))
            if not (rows := rows[seed:]):
                return found[0]
            floors = np.maximum(floors, np.sort(found[0])[:, -k]) if found[0].shape[1] >= k else floors
        sifted, rest = self.sift_best(rows, k, floors, excluded)
        found.append(sifted)
        if len(rest):
            direct = self._table.best(self._queries.take(rest), rows, k, floors[rest], excluded.select(rest))
            found.append(np.full((len(floors), direct.shape[1]), keys.NONE))
            found[-1][rest] = direct
        return np.concatenate(found, axis=1)

    def sift_counts(self, rows: range, thresholds: Floats) -> Sifted:
        with self._device.scanning():
            bars, tally = self._send(thresholds, thresholds)
            self._launch(rows, bars, tally, scans.COUNTS.value, tally, tally, tally)
            tallies = tally.cpu().numpy().reshape(self._count, -1)
        return Sifted(tallies[:, :2].copy(), np.flatnonzero(tallies[:, sifts.DOUBTFUL.value] > _most(rows)))

    def sift_best(self, rows: range, k: int, floors: Ints, excluded: Lists) -> Sifted:
        """An empty floor unpacks to NaN, which settles no row."""
        with self._device.scanning():
            bars, tally, *filters = self._send(
                keys.unpack(floors)[0], np.inf, limits_of(floors, excluded), excluded.ids
            )
            found = tally.new_full((self._count, _most(rows)), keys.NONE)
            self._launch(rows, bars, tally, scans.BEST.value, *filters, found)
            tallies = tally.cpu().numpy().reshape(self._count, -1)
            found = found[:, : tallies[:, sifts.FOUND.value].max()]  # mostly a few, so the wait repays itself
            best = (found.topk(k, sorted=False).values if found.shape[1] > k else found).cpu().numpy()
        return Sifted(best, np.flatnonzero(tallies[:, sifts.DOUBTFUL.value] > _most(rows)))

    def _send(self, lows: Floats, highs: Floats | float, *arrays: Ints) -> list[torch.Tensor]:
        """The queries' bars and an empty tally on the device, then `arrays`."""
        bars = np.empty((2, self._count), np.float32)
        bars[0], bars[1] = lows, highs
        return upload(self._device, bars, np.zeros((self._count, sifts.TALLIES.value), np.int64), *arrays)

    def _launch(self, rows: range, bars: torch.Tensor, tally: torch.Tensor, *reduction: Any) -> None:
        """`sift`, then `settle`. An array that the reduction never touches may be any of the right type."""
        device, count, words = self._device, self._count, -(-len(rows) // _WORD)
        marked = (tally.new_empty((count, words), dtype=torch.int32), words, tally)
        tile = device.fit(sifts.FEW if count <= sifts.FEW.queries else sifts.MANY, count, words * _WORD)
        arguments: tuple[Any, ...] = (*self._coarse, bars, rows.start, len(rows), *marked)
        device.launch(sifts.sift, sifts.ANY_FORM, tile, tile.programs(count, len(rows)), *arguments)
        tile = device.fit(scans.PAIRS, count, words)
        arguments = (*self._exact, bars, rows.start, *marked, _most(rows), *reduction)
        device.launch(sifts.settle, self._form, tile, tile.programs(count, words), *arguments)


def _most(rows: range) -> int:
    return _GRACE + len(rows) // _SHARE


def _halves(weights: NDArray[np.int16]) -> NDArray[np.int8]:
    """(Q, 2, features and zeros up to a whole step): high and low, where a weight is 128·high + low."""
    count, features = weights.shape
    halves, high = np.zeros((count, 2, features + -features % _DEPTH), np.int8), (weights + 64) >> 7
    halves[:, 0, :features], halves[:, 1, :features] = high, weights - (high << 7)
    return halves
