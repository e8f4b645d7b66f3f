"""Rank 0's `Backend`: it makes tables that span the ranks, frees them, and keeps the heartbeat."""

import itertools
import queue
import threading
import weakref
from collections import Counter

from gausscore_server.kernels.interface import DeviceTable, Floats
from gausscore_server.shards.group import RankGroup
from gausscore_server.shards.shard import HEARTBEAT, LOADS, Shard
from gausscore_server.shards.table import ShardedTable

_BEAT_SECONDS = 0.25


class ShardedBackend:
    """`memory`, `check` and a table's finaliser wait for no rank: the heartbeat does that for them."""

    def __init__(self, crew: RankGroup) -> None:
        self.local, self.name = crew.shard.backend, crew.shard.backend.name
        self._crew, self._ranks = crew, range(crew.shard.place.size)
        self._numbers = itertools.count()
        self._dropped: queue.SimpleQueue[int] = queue.SimpleQueue()  # the one queue that a finaliser may use
        self._dropping = threading.Lock()
        self._beat()
        threading.Thread(target=self._keep_beating, name="gausscore-heartbeat", daemon=True).start()

    def allocate(self, count: int, dimension: int, source: ShardedTable | None = None) -> ShardedTable:
        table = ShardedTable(self._crew, next(self._numbers), (count, dimension), self.allocate)
        weakref.finalize(table, self._dropped.put, table.number)
        arguments = (table.number, count, dimension, source and source.number, self._take_dropped())
        self._crew.ask(LOADS, Shard.allocate, dict.fromkeys(self._ranks, arguments))
        return table

    def wrap(self, mean: Floats, variance: Floats) -> DeviceTable:
        return self.local.wrap(mean, variance)

    def memory(self) -> tuple[int, int]:
        return self._memory

    def check(self) -> None:
        self._crew.check()

    def _keep_beating(self) -> None:
        try:
            while not self._crew.lost.wait(_BEAT_SECONDS):
                self._beat()
        except Exception as error:
            self._crew.lose(error)

    def _beat(self) -> None:
        replies = self._crew.ask(HEARTBEAT, Shard.heartbeat, dict.fromkeys(self._ranks, (self._take_dropped(),)))
        used, free, screens = zip(*replies.values(), strict=True)
        self._memory: tuple[int, int] = sum(used), min(free) * len(free)  # the fullest rank decides
        totals = Counter[int]()
        for own in screens:
            totals.update(dict(own))
        self._crew.screen_bytes = totals

    def _take_dropped(self) -> list[int]:
        with self._dropping:
            return [self._dropped.get() for _ in range(self._dropped.qsize())]
