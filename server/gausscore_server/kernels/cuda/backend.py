"""The GPU's `Backend` and `Table`: one tensor of quads (see `tiles`), and the kernels of `scans`.

A call makes one upload and one download for each group size among its queries, which mostly means one of each.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE
from gausscore_server.kernels.cuda.device import Device, Gpu, Interpreter, upload
from gausscore_server.kernels.cuda.jit import INTERPRETED
from gausscore_server.kernels.cuda.launches import Batch, limits_of, listed
from gausscore_server.kernels.cuda.sieve import CudaSieve
from gausscore_server.kernels.cuda.tiles import QUAD
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Ints, Lists, Queries, Rows
from gausscore_server.kernels.recent import Recent
from gausscore_server.kernels.screen import build_screen

_STAGED_FLOATS = 2**22  # written at a time


class CudaTable:
    slice_queries = 1024
    screen_bytes = 0

    def __init__(self, device: Device, count: int, dimension: int) -> None:
        self._device = device
        self.shape: tuple[int, int] = (count, dimension)
        self.slice_terms = device.slice_terms
        self._recent = Recent[list[tuple[slice | Ints, Batch]]]()
        with device.loading():
            self._cells = torch.zeros((-(-dimension // QUAD), count, 2, QUAD), dtype=torch.float32, device=device.place)

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        quads, dimension = len(self._cells), self.shape[1]
        run = max(1, _STAGED_FLOATS // dimension)
        for start in range(0, len(rows), run):
            some = rows[start : start + run]
            with self._device.loading():
                sent, ids = upload(self._device, values[start : start + run], listed(some))
                padded = pad(sent.view(len(some), dimension), (0, quads * QUAD - dimension))
                where = slice(some.start, some.stop) if isinstance(some, range) else ids
                self._cells[:, :, part][:, where] = padded.view(len(some), quads, QUAD).transpose(0, 1)

    def copy(self, count: int) -> "CudaTable":
        table = CudaTable(self._device, count, self.shape[1])
        with self._device.loading():
            table._cells[:, : self.shape[0]] = self._cells
        return table

    def sieve(self, features: int) -> CudaSieve:
        return CudaSieve(self, self._device, self._cells, features)

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        with self._device.scanning():
            cells = self._cells.index_select(1, *upload(self._device, ids))
            parts = cells.permute(2, 1, 0, 3).flatten(2)[:, :, : self.shape[1]].contiguous().cpu().numpy()
        return parts[MEAN], parts[VARIANCE]

    def score_pairs(self, queries: Queries, owners: Ints, ids: Ints) -> Floats:
        scores = np.empty(len(ids), np.float32)
        with self._device.scanning():
            for which, batch in self._batches(queries, ids):
                if isinstance(which, slice):
                    return batch.pairs(owners, ids)
                if len(own := np.flatnonzero(queries.group[owners] == batch.group)):
                    scores[own] = batch.pairs(which.searchsorted(owners[own]), ids[own])
        return scores

    def score_all(self, queries: Queries, rows: Rows) -> Floats:
        scores = np.empty((len(queries.offset), len(rows)), np.float32)
        with self._device.scanning():
            for which, batch in self._batches(queries, rows):
                scores[which] = batch.scores(rows)
        return scores

    def count(self, queries: Queries, rows: Rows, thresholds: Floats) -> Ints:
        counts = np.zeros((len(thresholds), 2), np.int64)
        with self._device.scanning():
            for which, batch in self._batches(queries, rows):
                counts[which] = batch.counts(rows, thresholds[which])
        return counts

    def best(self, queries: Queries, rows: Rows, k: int, floors: Ints, excluded: Lists) -> Ints:
        k = max(1, min(k, len(rows)))
        found, limits = np.full((len(floors), k), keys.NONE, np.int64), limits_of(floors, excluded)
        with self._device.scanning():
            for which, batch in self._batches(queries, rows):
                found[which] = batch.best(rows, k, limits[which], excluded.ids)
        return found

    def _batches(self, queries: Queries, rows: Rows) -> list[tuple[slice | Ints, Batch]]:
        return self._recent.get(queries, self._split) if len(rows) else []

    def _split(self, queries: Queries) -> list[tuple[slice | Ints, Batch]]:
        """The queries of each group size, which is one number for a whole launch, and their places."""
        sizes = set(queries.group.tolist())
        if len(sizes) == 1:
            return [(slice(None), Batch(self._device, self._cells, queries))]
        places = (np.flatnonzero(queries.group == size) for size in sizes)
        return [(which, Batch(self._device, self._cells, queries.take(which))) for which in places]


class CudaBackend:
    def __init__(self, device: str) -> None:
        """Open "cuda" or "cuda:N", and compile and load every kernel for it."""
        self._device: Device = Interpreter(device) if INTERPRETED else Gpu(device)
        self.name = self._device.name
        if not INTERPRETED:
            self._rehearse()

    def allocate(self, count: int, dimension: int) -> CudaTable:
        return CudaTable(self._device, count, dimension)

    def wrap(self, mean: Floats, variance: Floats) -> CudaTable:
        table = self.allocate(*mean.shape)
        table.write(MEAN, range(len(mean)), mean)
        table.write(VARIANCE, range(len(mean)), variance)
        return table

    def memory(self) -> tuple[int, int]:
        return self._device.memory()

    def check(self) -> None:
        self._device.check()

    def _rehearse(self) -> None:
        """Use torch's own kernels once: CUDA loads each on first use, which would stall somebody's call."""
        table, ones = self.wrap(*np.ones((2, 4096, 1), np.float32)), np.ones((1, 1), np.float32)
        for count in (1, table.slice_queries):  # torch picks its way of selecting by the shape
            queries = Queries(DISTANCE, 1.0, ones, ones, ones, ones[0], np.array([16])).take(np.zeros(count, np.int64))
            question = (queries, range(table.shape[0]), 10, np.full(count, keys.NONE), Lists.empty(count))
            table.best(*question)
            if screen := build_screen(table, queries):
                screen.best(*question)
            table.gather(np.arange(count))
