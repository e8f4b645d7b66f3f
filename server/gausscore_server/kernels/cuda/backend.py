"""The GPU's `Backend`, `Table` and `Scan`: one tensor of quads (see `tiles`), and the kernels of `scans`.

A call makes one upload and one download for each group size among its queries, which mostly means one of each.
"""

from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.functional import pad

from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE
from gausscore_server.kernels.cuda import launches
from gausscore_server.kernels.cuda.counting import FEW
from gausscore_server.kernels.cuda.device import Device, Gpu, Interpreter, upload
from gausscore_server.kernels.cuda.jit import INTERPRETED
from gausscore_server.kernels.cuda.launches import Allowed, Batch, listed
from gausscore_server.kernels.cuda.screen import LEAST_CAPABILITY
from gausscore_server.kernels.cuda.tiles import QUAD
from gausscore_server.kernels.cuda.training.launches import VARIANTS as TRAINING_VARIANTS
from gausscore_server.kernels.cuda.training.parameters import CudaParameters
from gausscore_server.kernels.interface import (
    MEAN,
    NO_INDEXES,
    VARIANCE,
    Floats,
    Ints,
    Lists,
    Located,
    Queries,
    QueryRows,
    Rows,
)
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, SLICE_SECONDS, DeviceScan, Pace
from gausscore_server.kernels.thresholds import accumulate
from gausscore_server.kernels.trainable import Parameters

_STAGED_FLOATS = 2**22  # written at a time
_FEWEST_QUERIES, _MOST_QUERIES = 1024, 4096
_SPARSE = 16  # a mask that allows fewer than one row in so many is scanned as a list of ids


class CudaTable:
    index_bytes = index_needs = NO_INDEXES
    present = None

    def __init__(self, device: Device, count: int, dimension: int) -> None:
        self.device = device
        self.shape: tuple[int, int] = (count, dimension)
        self.slice_terms = device.slice_terms
        # Each batch has its round trips, so a small table takes as many queries as one slice can scan.
        self.slice_queries = min(max(self.slice_terms // max(1, count * dimension), _FEWEST_QUERIES), _MOST_QUERIES)
        self._masks = WeakKeyDictionary[Mask, torch.Tensor]()
        self.screen_kernels = "cuda" if device.capability >= LEAST_CAPABILITY else None
        with device.loading():
            self.cells = torch.zeros((-(-dimension // QUAD), count, 2, QUAD), dtype=torch.float32, device=device.place)

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        quads, dimension = len(self.cells), self.shape[1]
        run = max(1, _STAGED_FLOATS // dimension)
        for start in range(0, len(rows), run):
            some = rows[start : start + run]
            with self.device.loading():
                sent, ids = upload(self.device, values[start : start + run], listed(some))
                padded = pad(sent.view(len(some), dimension), (0, quads * QUAD - dimension))
                where = slice(some.start, some.stop) if isinstance(some, range) else ids
                self.cells[:, :, part][:, where] = padded.view(len(some), quads, QUAD).transpose(0, 1)

    def copy(self, count: int) -> "CudaTable":
        table = CudaTable(self.device, count, self.shape[1])
        with self.device.loading():
            table.cells[:, : self.shape[0]] = self.cells
        return table

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        with self.device.scanning():
            cells = self.cells.index_select(1, *upload(self.device, ids))
            parts = cells.permute(2, 1, 0, 3).flatten(2)[:, :, : self.shape[1]].contiguous().cpu().numpy()
        return parts[MEAN], parts[VARIANCE]

    def locate(self, ids: Ints) -> Located:
        return Located(self, ids)

    def open(self, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> "CudaScan":
        return CudaScan(self, queries, pace, excluded)

    def prepare(self, queries: QueryRows) -> Queries:
        with self.device.scanning():
            return launches.prepare(self.device, queries)

    def score_pairs(self, queries: QueryRows, owners: Ints, ids: Ints, pace: Pace = FULL_PACE) -> Floats:
        with self.device.scanning():
            return launches.prepare_and_score(self.device, self.cells, queries, owners, ids)

    def restrict(self, rows: Rows, allowed: Mask | None) -> tuple[Rows, Allowed]:
        """The allowed rows as the kernels take them. A mask is uploaded on its first use, and kept while it lives."""
        if allowed is None:
            return rows, None
        if not isinstance(rows, range) or allowed.size * _SPARSE < allowed.count:
            return allowed.among(rows), None
        if allowed not in self._masks:
            (self._masks[allowed],) = upload(self.device, allowed.words.view(np.int32))
        return rows, self._masks[allowed]


class CudaScan(DeviceScan):
    table: CudaTable

    @cached_property
    def batches(self) -> list[tuple[slice | Ints, Batch]]:
        """The places and the batch of the queries of each group size, since one launch takes one group size."""
        queries, batch = self.queries, partial(Batch, self.table.device, self.table.cells)
        sizes = set(queries.group.tolist())
        if len(sizes) == 1:
            return [(slice(None), batch(queries, self.excluded))]
        places = (np.flatnonzero(queries.group == size) for size in sizes)
        return [(which, batch(queries.take(which), self.excluded.select(which))) for which in places]

    def score_pairs(self, owners: Ints, ids: Ints) -> Floats:
        scores = np.empty(len(ids), np.float32)
        with self.table.device.scanning():
            for which, batch in self._batches_for(ids):
                if isinstance(which, slice):
                    return batch.pairs(owners, ids)
                if len(own := np.flatnonzero(self.queries.group[owners] == batch.group)):
                    scores[own] = batch.pairs(which.searchsorted(owners[own]), ids[own])
        return scores

    def score_all(self, rows: Rows) -> Floats:
        scores = np.empty((self.size, len(rows)), np.float32)
        with self.table.device.scanning():
            for which, batch in self._batches_for(rows):
                scores[which] = batch.scores(rows)
        return scores

    def count(self, rows: Rows, thresholds: Floats, allowed: Mask | None = None) -> Ints:
        counts = np.zeros((self.size, 2), np.int64)
        with self.table.device.scanning():
            rows, words = self.table.restrict(rows, allowed)
            for which, batch in self._batches_for(rows):
                counts[which] = batch.counts(rows, thresholds[which], words)
        return counts

    def count_each(self, rows: Rows, offsets: Ints, thresholds: Floats) -> Ints:
        counts, spans = np.zeros((2, len(thresholds)), np.int64), np.stack([offsets[:-1], offsets[1:]], 1)
        with self.table.device.scanning():
            for which, batch in self._batches_for(rows):
                counts += batch.counts_each(rows, spans[which], thresholds)
        accumulate(offsets, thresholds, counts, FEW.value)
        return counts

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Mask | None = None) -> Ints:
        with self.table.device.scanning():
            return self._best(*self.table.restrict(rows, allowed), k, floors, None)

    def best_as(self, rows: Ints, names: Ints, k: int, floors: Ints) -> Ints:
        with self.table.device.scanning():
            return self._best(rows, None, k, floors, names)

    def _best(self, rows: Rows, words: Allowed, k: int, floors: Ints, names: Ints | None) -> Ints:
        k = max(1, min(k, len(rows)))
        found = np.full((self.size, k), keys.NONE, np.int64)
        for which, batch in self._batches_for(rows):
            found[which] = batch.best(rows, k, floors[which], words, names)
        return found

    def _batches_for(self, rows: Rows) -> list[tuple[slice | Ints, Batch]]:
        return self.batches if len(rows) else []


class CudaBackend:
    is_host, slice_seconds = False, SLICE_SECONDS

    def __init__(self, device: str) -> None:
        """Open "cuda" or "cuda:N", and compile and load every kernel for its scans."""
        self._device: Device = Interpreter(device) if INTERPRETED else Gpu(device)
        self.name, self.local = self._device.name, self
        self._can_train = bool(INTERPRETED)  # the interpreter has nothing to compile
        if not INTERPRETED:
            self._warm_up()

    def allocate(self, count: int, dimension: int) -> CudaTable:
        return CudaTable(self._device, count, dimension)

    def wrap(self, mean: Floats, variance: Floats) -> CudaTable:
        table = self.allocate(*mean.shape)
        table.write(MEAN, range(len(mean)), mean)
        table.write(VARIANCE, range(len(mean)), variance)
        return table

    def parameters(self, entities: int, relations: int, dimension: int) -> Parameters:
        """The first call compiles the training kernels, and checks them against the CPU's."""
        if not self._can_train:
            from gausscore_server.kernels.cuda.training import check  # it compiles or loads the CPU's kernels

            self._device.load(TRAINING_VARIANTS)
            for case in check.CASES:
                check.check_step(self._parameters, self.name, case)
            self._can_train = True
        return self._parameters(entities, relations, dimension)

    def _parameters(self, entities: int, relations: int, dimension: int) -> Parameters:
        return CudaParameters(self.allocate(entities + relations, dimension), entities)

    def memory(self) -> tuple[int, int]:
        return self._device.memory()

    def check(self) -> None:
        self._device.check()

    def _warm_up(self) -> None:
        """Use torch's own kernels once: CUDA loads each on first use, which would stall somebody's call."""
        table, ones = self.wrap(*np.ones((2, 4096, 1), np.float32)), np.ones((1, 1), np.float32)
        for count in (1, _FEWEST_QUERIES, _MOST_QUERIES):  # torch picks its way of selecting by the shape
            queries = Queries(DISTANCE, 1.0, ones, ones, ones, ones[0], np.array([16])).take(np.zeros(count, np.int64))
            table.open(queries).best(range(table.shape[0]), 10, np.full(count, keys.NONE))
            table.gather(np.arange(count))
