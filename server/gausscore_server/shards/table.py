"""A `Table` whose rows lie on all ranks. It splits a call by rank, and merges the ranks' results."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries, Rows
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, Nearby, Pace, Scan
from gausscore_server.models.building import Column
from gausscore_server.models.model import Settings
from gausscore_server.models.pages import PAGE_ROWS, PageStats
from gausscore_server.ops.steps import Steps, parts
from gausscore_server.shards.group import RankGroup
from gausscore_server.shards.partition import Partition
from gausscore_server.shards.shard import LOADS, SCANS, Shard

T = TypeVar("T")
STRETCH = 4
"""A sharded table's slice is this many times a device's, since each exchange adds about half a device's slice."""
_MOVED_VALUES = 1 << 20  # of each part, in one exchange: scans wait while rows are gathered
_READ_VALUES = 1 << 23  # by each rank, in one exchange: other loads wait meanwhile


class ShardedTable:
    """Only the ranks that hold some of a call's rows work on it. One page or less needs no exchange at all."""

    present = None

    def __init__(self, group: RankGroup, shape: tuple[int, int], source: int | None = None) -> None:
        """Allocate it on every rank, starting with the rows of the table numbered `source` if there is one."""
        self.group, self.shape, ranks = group, shape, range(group.shard.info.size)
        self.number = group.number(self, ranks)
        self.partitions = [Partition(rank, len(ranks)) for rank in ranks[: -(-shape[0] // PAGE_ROWS)]]
        needs = group.ask(LOADS, Shard.allocate, dict.fromkeys(ranks, (self.number, *shape, source)))
        self.index_needs: Mapping[str, int] = sum(map(Counter, map(dict, needs.values())), Counter[str]())
        self.index_bytes: Mapping[str, int] = {}
        self._masks = WeakKeyDictionary[Mask, tuple[int, set[int]]]()  # each one's number, and the ranks that have it

    @property
    def slice_terms(self) -> int:
        return self.group.shard.tables[self.number].slice_terms * len(self.partitions) * STRETCH

    @property
    def slice_queries(self) -> int:
        return self.group.shard.tables[self.number].slice_queries

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        for run in parts(len(rows), _MOVED_VALUES // self.shape[1]):
            self._write(part, rows[run], values[run])

    def _write(self, part: int, rows: Rows, values: Floats) -> None:
        self.ask(LOADS, Shard.write, rows, lambda shard, own: (part, own, values[shard.places(rows)]))

    def read(self, path: Path, settings: Settings, column: Column, stats: PageStats) -> None:
        """Have each rank read and check its own pages of a model file's column, and record their statistics."""
        source = (str(path.absolute()), astuple(settings), (column.table, column.part), self.shape)
        step = max(1, _READ_VALUES // (PAGE_ROWS * self.shape[1])) * PAGE_ROWS * self.partitions[0].size
        for first in range(0, self.shape[0], step):
            rows = range(first, min(first + step, self.shape[0]))
            for shard, (digests, extents) in self.ask(LOADS, Shard.read, rows, lambda _, own: (own, *source)).items():
                pages = first // PAGE_ROWS + shard.rank + shard.size * np.arange(len(digests))
                stats.digests[pages, column.part], stats.extents[pages, column.part] = digests, extents

    def copy(self, count: int) -> "ShardedTable":
        return ShardedTable(self.group, (count, self.shape[1]), self.number)

    def build_index(self, kind: str, typical: Queries) -> Steps[None]:
        """Have each rank build an index of its own rows."""
        sizes = yield from self.ask_until_done(LOADS, Shard.build_index, lambda _: (kind, typical))
        self.index_bytes = {**self.index_bytes, kind: sum(sizes)}
        self.index_needs = {other: needs for other, needs in self.index_needs.items() if other != kind}

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        mean, variance = (np.empty((len(ids), self.shape[1]), np.float32) for _ in range(2))
        for run in parts(len(ids), _MOVED_VALUES // self.shape[1]):
            for shard, rows in self.ask(SCANS, Shard.gather, ids[run], lambda _, own: (own,)).items():
                places = run.start + shard.places(ids[run])
                mean[places], variance[places] = rows
        return mean, variance

    def locate(self, ids: Ints) -> None:
        """Its rows lie in other processes."""

    def open(self, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> "ShardedScan":
        return ShardedScan(self, queries, pace, excluded)

    def name_mask(self, shard: Partition, mask: Mask | None) -> list[Any]:
        """How a command names a mask to a rank. The rank gets its words once, and keeps them while the mask lives."""
        if mask is None:
            return []
        if mask not in self._masks:
            self._masks[mask] = self.group.number(mask, ranks := set[int]()), ranks
        number, ranks = self._masks[mask]
        if shard.rank in ranks:
            return [number]
        ranks.add(shard.rank)
        return [number, shard.local_words(mask)]

    def ask(
        self,
        channel: str,
        method: Callable[..., T],
        rows: Rows,
        arguments: Callable[[Partition, Rows], tuple[Any, ...]],
    ) -> dict[Partition, T]:
        """Call a method on the ranks that hold any of `rows`. `arguments` gets a rank and its own ids of them."""
        held = ((shard, shard.local(rows)) for shard in self.partitions)
        calls = {shard.rank: (self.number, *arguments(shard, own)) for shard, own in held if len(own)}
        return {self.partitions[rank]: result for rank, result in self.group.ask(channel, method, calls).items()}

    def ask_until_done(
        self, channel: str, method: Callable[..., T | None], arguments: Callable[[Partition], tuple[Any, ...]]
    ) -> Steps[list[T]]:
        """Call a method on every rank that holds rows, and again on each that returns None, until all have a result."""
        results, waiting = list[T](), self.partitions
        while True:
            calls = {shard.rank: (self.number, *arguments(shard)) for shard in waiting}
            replies = self.group.ask(channel, method, calls)
            results += [reply for reply in replies.values() if reply is not None]
            if not (waiting := [shard for shard in waiting if replies[shard.rank] is None]):
                return results
            yield


class ShardedScan(Scan):
    """A rank gets the queries with its first command of the scan, and keeps them until the scan is dropped."""

    table: ShardedTable

    def __init__(self, table: ShardedTable, queries: Queries, pace: Pace, excluded: Lists | None) -> None:
        super().__init__(table, queries, pace, excluded)
        self._opened: set[int] = set()
        own = table.group.shard.tables[table.number].open(queries)  # nothing is uploaded until a scan is used
        self.selected_pairs = own.selected_pairs * len(table.partitions)
        self._number = table.group.number(self, self._opened)

    def score_pairs(self, owners: Ints, ids: Ints) -> Floats:
        def arguments(shard: Partition, own: Rows) -> tuple[list[Any], str, Ints, Rows]:
            theirs = owners[shard.places(ids)]
            if shard.rank not in self._opened and len(own) < self.size:  # then a query for each pair is less to send
                return [None, self.pace.is_shared, self.queries.take(theirs)], "score_pairs", np.arange(len(own)), own
            return self._on(shard), "score_pairs", theirs, own

        scores = np.empty(len(ids), np.float32)
        for shard, found in self.table.ask(SCANS, Shard.scan, ids, arguments).items():
            scores[shard.places(ids)] = found
        return scores

    def score_all(self, rows: Rows) -> Floats:
        scores = np.empty((self.size, len(rows)), np.float32)
        replies = self.table.ask(SCANS, Shard.scan, rows, lambda shard, own: (self._on(shard), "score_all", own))
        for shard, found in replies.items():
            scores[:, shard.places(rows)] = found
        return scores

    def count(self, rows: Rows, thresholds: Floats, allowed: Mask | None = None) -> Ints:
        return sum(self._reduce(Shard.count, rows, allowed, thresholds), np.zeros((self.size, 2), np.int64))

    def count_each(self, rows: Rows, offsets: Ints, thresholds: Floats) -> Ints:
        def arguments(shard: Partition, own: Rows) -> tuple[Any, ...]:
            return self._on(shard), "count_each", own, offsets, thresholds

        replies = self.table.ask(SCANS, Shard.scan, rows, arguments)
        return sum(replies.values(), np.zeros((2, len(thresholds)), np.int64))

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Mask | None = None) -> Ints:
        found = self._reduce(Shard.best, rows, allowed, k, floors)
        return np.concatenate(found or [np.full((self.size, 1), keys.NONE)], axis=1)

    def nearby(self, k: int, depth: float, allowed: Mask | None = None) -> Steps[Nearby]:
        """Each rank searches its own clusters. A query gives up if it does so on any rank."""

        def arguments(shard: Partition) -> tuple[Any, ...]:
            return self._on(shard), self.table.name_mask(shard, allowed), k, depth

        found, gave_up = zip(*(yield from self.table.ask_until_done(SCANS, Shard.nearby, arguments)), strict=True)
        return Nearby(np.hstack(found), np.any(gave_up, axis=0))

    def _reduce(self, method: Callable[..., Ints], rows: Rows, allowed: Mask | None, *rest: Any) -> list[Ints]:
        def arguments(shard: Partition, own: Rows) -> tuple[Any, ...]:
            return self._on(shard), self.table.name_mask(shard, allowed), own, *rest

        return [*self.table.ask(SCANS, method, rows, arguments).values()]

    def _on(self, shard: Partition) -> list[Any]:
        """How a command names this scan to a rank."""
        if shard.rank in self._opened:
            return [self._number, self.pace.is_shared]
        self._opened.add(shard.rank)
        return [self._number, self.pace.is_shared, self.queries, shard.local_lists(self.excluded)]
