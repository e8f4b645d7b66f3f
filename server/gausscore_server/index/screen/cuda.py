"""The screen on a GPU. It reads the queries that the direct scan uploads, and downloads only answers."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gausscore_server.index.screen.codes import Probes
from gausscore_server.kernels import keys
from gausscore_server.kernels.cuda import scans, screen
from gausscore_server.kernels.cuda.backend import CudaScan, CudaTable
from gausscore_server.kernels.cuda.device import upload
from gausscore_server.kernels.cuda.launches import Allowed, Batch
from gausscore_server.kernels.interface import Floats, Ints, Rows
from gausscore_server.kernels.screen import EXACT_EXTRAS

# A query is scanned directly if it leaves more than _FEW rows plus one in _SHARE in doubt, since a scattered pair
# is bound by memory and costs about as much as a dozen pairs of a scan.
_FEW, _SHARE = 16, 24
_SEED = 4  # times √(k·rows) are scanned directly for a first threshold, which balances their cost with the rescoring's
_ALIGNMENT, _DEPTH, _WORD = screen.CODE_ALIGNMENT, screen.DEPTH.value, screen.WORD.value


class Attempt(NamedTuple):
    answers: Ints  # as the scan's method gives them, except for the queries in `failed`
    failed: Ints  # the queries that left too many rows in doubt: their counts mean nothing, and their keys are NONE


class CudaCodeTable:
    """Codes row by row, each padded to the widest load."""

    gain = 4

    def __init__(self, table: CudaTable, count: int, length: int, extras: int) -> None:
        self.device, self.cells = table.device, table.cells
        count += self.device.fit(screen.MANY, 1, count + _WORD).rows  # the last tile overruns
        with self.device.loading():
            self.codes = table.cells.new_zeros((count, length + -length % _ALIGNMENT), dtype=torch.int8)
            self.extras = table.cells.new_zeros((count, extras))

    def write(self, first: int, codes: NDArray[np.int8], extras: Floats) -> None:
        rows = slice(first, first + len(codes))
        with self.device.loading():
            sent_codes, sent_extras = upload(self.device, codes, extras)
            self.codes[rows, : codes.shape[1]] = sent_codes.view(codes.shape)
            self.extras[rows] = sent_extras.view(extras.shape)

    def open(self, direct: CudaScan, probes: Probes) -> CudaScan:
        scan = CudaScan(direct.table, direct.queries, direct.pace, direct.excluded)
        with self.device.scanning():
            scan.batches = [(which, ScreenBatch(self, batch, probes, which)) for which, batch in direct.batches]
        return scan


class ScreenBatch(Batch):
    """A batch that counts and selects runs of rows through the screen. It shares the direct batch's uploads."""

    def __init__(self, table: CudaCodeTable, direct: Batch, probes: Probes, which: slice | Ints) -> None:
        super().__init__(table.device, table.cells, direct.queries, direct.excluded)
        padded = np.pad(probes.weights[which], [(0, 0), (0, -probes.weights.shape[1] % _DEPTH)])
        weights, extras = direct.send(padded, probes.extras[which])
        self._direct, self.leading, self.excluded_ids = direct, direct.leading, direct.excluded_ids
        self.all_rows = direct.all_rows
        self._form = screen.EXACT if table.extras.shape[1] == EXACT_EXTRAS else screen.INEXACT
        rows = table.codes, table.extras, table.codes.shape[1] // _ALIGNMENT
        self._coarse = (*rows, weights, extras, self._count, padded.shape[1] // _DEPTH)

    def counts(self, rows: Rows, thresholds: Floats, allowed: Allowed) -> Ints:
        if not isinstance(rows, range):
            return super().counts(rows, thresholds, allowed)
        counts, failed = self.try_count(rows, thresholds, allowed)
        if len(failed):
            counts[failed] = self._only(failed).counts(rows, thresholds[failed], allowed)
        return counts

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Allowed, names: Ints | None = None) -> Ints:
        seed = _SEED * math.isqrt(k * len(rows)) if floors.min() == keys.NONE else 0
        if seed >= len(rows) or not isinstance(rows, range):
            return super().best(rows, k, floors, allowed, names)
        first = super().best(rows[:seed], k, floors, allowed) if seed else np.full((len(floors), k), keys.NONE)
        rows, floors = rows[seed:], np.maximum(floors, first.min(1))
        answers, failed = self.try_best(rows, k, floors, allowed)
        direct = np.full((len(floors), min(k, len(rows)) if len(failed) else 0), keys.NONE)
        if len(failed):
            direct[failed] = self._only(failed).best(rows, direct.shape[1], floors[failed], allowed)
        return np.sort(np.hstack([first, answers, direct]))[:, -k:]

    def try_count(self, rows: range, thresholds: Floats, allowed: Allowed = None) -> Attempt:
        sent, tally = self._send_thresholds(thresholds)
        self._launch(rows, allowed, sent, tally, scans.COUNTS.value, tally, tally, tally)
        tallies = tally.cpu().numpy().reshape(self._count, -1)
        return Attempt(tallies[:, :2].copy(), np.flatnonzero(tallies[:, screen.DOUBTFUL.value] > _most(rows)))

    def try_best(self, rows: range, k: int, floors: Ints, allowed: Allowed = None) -> Attempt:
        """An empty floor unpacks to NaN, which leaves every row in doubt."""
        sent, tally, limits = self._send_thresholds(keys.unpack(floors)[0], self.limits(floors))
        found = tally.new_full((self._count, _most(rows)), keys.NONE)
        self._launch(rows, allowed, sent, tally, scans.BEST.value, limits, self.excluded_ids, found)
        tallies = tally.cpu().numpy().reshape(self._count, -1)
        found = found[:, : tallies[:, screen.FOUND.value].max()]  # usually few, so waiting for the count saves time
        best = (found.topk(k, sorted=False).values if found.shape[1] > k else found).cpu().numpy()
        return Attempt(best, np.flatnonzero(tallies[:, screen.DOUBTFUL.value] > _most(rows)))

    def _only(self, which: Ints) -> Batch:
        """The direct batch of some of the queries."""
        if len(which) == self._count:
            return self._direct
        return Batch(self._device, self._cells, self.queries.take(which), self.excluded.select(which))

    def _send_thresholds(self, thresholds: Floats, *arrays: Ints) -> list[torch.Tensor]:
        """Upload the queries' thresholds, an empty tally, and `arrays`."""
        return upload(self._device, thresholds, np.zeros((self._count, screen.TALLIES.value), np.int64), *arrays)

    def _launch(
        self, rows: range, allowed: Allowed, thresholds: torch.Tensor, tally: torch.Tensor, *reduction: Any
    ) -> None:
        """`mark`, then `rescore`. An array that the reduction never touches may be any of the right type."""
        device, count, words = self._device, self._count, -(-len(rows) // _WORD)
        marked = (tally.new_empty((count, words), dtype=torch.int32), words, tally)
        tile = device.fit(screen.FEW if count <= screen.FEW.queries else screen.MANY, count, words * _WORD)
        arguments: tuple[Any, ...] = (*self._coarse, thresholds, rows.start, len(rows), *self.mask(allowed), *marked)
        device.launch(screen.mark, self._form, tile, tile.programs(count, len(rows)), *arguments, reduction[0])
        tile = device.fit(scans.PAIRS, count, words)
        arguments = (*self.leading, count, thresholds, rows.start, *marked, _most(rows), *reduction)
        device.launch(screen.rescore, self.queries.form, tile, tile.programs(count, words), *arguments)


def _most(rows: range) -> int:
    return _FEW + len(rows) // _SHARE
