"""A `Table` whose rows lie on all ranks. It splits a call by rank, and joins the results as those of tiles join."""

from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries, Rows
from gausscore_server.models.building import Column
from gausscore_server.models.model import Settings
from gausscore_server.models.pages import PAGE_ROWS, PageStats
from gausscore_server.ops.steps import parts
from gausscore_server.shards.group import RankGroup
from gausscore_server.shards.partition import Partition
from gausscore_server.shards.shard import LOADS, SCANS, Shard

T = TypeVar("T")
STRETCH = 4
"""How many of a device's slices make one of a sharded table, since an exchange takes about half of one."""
_MOVED_VALUES = 1 << 20  # of each part, in one exchange: scans wait while rows are gathered
_READ_VALUES = 1 << 23  # by each rank, in one exchange: other loads wait meanwhile


class ShardedTable:
    """Only the ranks that hold some of a call's rows work on it. One page or less needs no exchange at all."""

    def __init__(
        self, crew: RankGroup, number: int, shape: tuple[int, int], allocate: "Callable[..., ShardedTable]"
    ) -> None:
        self.number, self.shape = number, shape
        self._crew, self._allocate, size = crew, allocate, crew.shard.place.size
        self._shares = [Partition(rank, size) for rank in range(min(size, -(-shape[0] // PAGE_ROWS)))]
        self._excluded: tuple[Lists | None, list[Lists]] = None, []

    @property
    def slice_terms(self) -> int:
        return self._crew.shard.tables[self.number].slice_terms * len(self._shares) * STRETCH

    @property
    def slice_queries(self) -> int:
        return self._crew.shard.tables[self.number].slice_queries

    @property
    def screen_bytes(self) -> int:
        return self._crew.screen_bytes.get(self.number, 0)

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        for run in parts(len(rows), _MOVED_VALUES // self.shape[1]):
            self._write(part, rows[run], values[run])

    def _write(self, part: int, rows: Rows, values: Floats) -> None:
        self._ask(LOADS, Shard.write, rows, lambda share, own: (part, own, values[share.places(rows)]))

    def read(self, path: Path, settings: Settings, column: Column, survey: PageStats) -> None:
        """Have each rank read, check and survey its own pages of a model file's column."""
        source = (str(path.absolute()), astuple(settings), (column.table, column.part), self.shape)
        step = max(1, _READ_VALUES // (PAGE_ROWS * self.shape[1])) * PAGE_ROWS * self._shares[0].size
        for first in range(0, self.shape[0], step):
            rows = range(first, min(first + step, self.shape[0]))
            for share, (digests, extents) in self._ask(LOADS, Shard.read, rows, lambda _, own: (own, *source)).items():
                pages = first // PAGE_ROWS + share.rank + share.size * np.arange(len(digests))
                survey.digests[pages, column.part], survey.extents[pages, column.part] = digests, extents

    def copy(self, count: int) -> "ShardedTable":
        return self._allocate(count, self.shape[1], self)

    def screened(self, typical: Queries) -> "ShardedTable":
        """Have each rank screen its own rows."""
        self._ask(LOADS, Shard.screen, range(self.shape[0]), lambda *_: (typical,))
        return self

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        mean, variance = (np.empty((len(ids), self.shape[1]), np.float32) for _ in range(2))
        for run in parts(len(ids), _MOVED_VALUES // self.shape[1]):
            for share, rows in self._ask(SCANS, Shard.gather, ids[run], lambda _, own: (own,)).items():
                places = run.start + share.places(ids[run])
                mean[places], variance[places] = rows
        return mean, variance

    def score_pairs(self, queries: Queries, owners: Ints, ids: Ints) -> Floats:
        def arguments(share: Partition, own: Rows) -> tuple[Queries, Ints, Rows]:
            theirs = owners[share.places(ids)]
            if len(own) < len(queries.offset):  # then a query for each pair is less to send than all queries
                return queries.take(theirs), np.arange(len(own)), own
            return queries, theirs, own

        scores = np.empty(len(ids), np.float32)
        for share, found in self._ask(SCANS, Shard.score_pairs, ids, arguments).items():
            scores[share.places(ids)] = found
        return scores

    def score_all(self, queries: Queries, rows: Rows) -> Floats:
        scores = np.empty((len(queries.offset), len(rows)), np.float32)
        for share, found in self._ask(SCANS, Shard.score_all, rows, lambda _, own: (queries, own)).items():
            scores[:, share.places(rows)] = found
        return scores

    def count(self, queries: Queries, rows: Rows, thresholds: Floats) -> Ints:
        counts = self._ask(SCANS, Shard.count, rows, lambda _, own: (queries, own, thresholds))
        return sum(counts.values(), np.zeros((len(thresholds), 2), np.int64))

    def best(self, queries: Queries, rows: Rows, k: int, floors: Ints, excluded: Lists) -> Ints:
        whole, split = self._excluded
        if whole is not excluded:  # it comes back with each slice of its scan
            split = [share.local_lists(excluded) for share in self._shares]
            self._excluded = excluded, split
        found = self._ask(SCANS, Shard.best, rows, lambda share, own: (queries, own, k, floors, split[share.rank]))
        return np.concatenate([*found.values()] or [np.full((len(floors), 1), keys.NONE)], axis=1)

    def _ask(
        self,
        channel: str,
        method: Callable[..., T],
        rows: Rows,
        arguments: Callable[[Partition, Rows], tuple[Any, ...]],
    ) -> dict[Partition, T]:
        """Call a method on the ranks that hold any of `rows`. `arguments` gets a share, and its local ids of them."""
        held = ((share, share.local(rows)) for share in self._shares)
        calls = {share.rank: (self.number, *arguments(share, own)) for share, own in held if len(own)}
        return {self._shares[rank]: result for rank, result in self._crew.ask(channel, method, calls).items()}
