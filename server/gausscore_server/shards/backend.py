"""Rank 0's `Backend`: it makes tables that span the ranks, and keeps the heartbeat."""

import threading

from gausscore.errors import FailedPrecondition
from gausscore_server.kernels.interface import DeviceTable, Floats
from gausscore_server.kernels.trainable import Parameters
from gausscore_server.shards.group import RankGroup
from gausscore_server.shards.shard import HEARTBEAT, Shard
from gausscore_server.shards.table import STRETCH, ShardedTable

_BEAT_SECONDS = 0.25


class ShardedBackend:
    """`memory` and `check` never wait for another process, because they report what the last heartbeat found."""

    def __init__(self, group: RankGroup) -> None:
        self.local, self.name = group.shard.backend, group.shard.backend.name
        self._group, self._ranks = group, range(group.shard.info.size)
        self.is_host, self.slice_seconds = False, self.local.slice_seconds * STRETCH
        self._beat()
        threading.Thread(target=self._keep_beating, name="gausscore-heartbeat", daemon=True).start()

    def allocate(self, count: int, dimension: int) -> ShardedTable:
        return ShardedTable(self._group, (count, dimension))

    def wrap(self, mean: Floats, variance: Floats) -> DeviceTable:
        return self.local.wrap(mean, variance)

    def parameters(self, entities: int, relations: int, dimension: int) -> Parameters:
        raise FailedPrecondition(
            "a sharded server cannot train; train on a server with one device, and publish the model to this one"
        )

    def memory(self) -> tuple[int, int]:
        return self._memory

    def check(self) -> None:
        self._group.check()

    def _keep_beating(self) -> None:
        try:
            while not self._group.lost.wait(_BEAT_SECONDS):
                self._beat()
        except Exception as error:
            self._group.lose(error)

    def _beat(self) -> None:
        replies = self._group.ask(HEARTBEAT, Shard.heartbeat, dict.fromkeys(self._ranks, ()))
        used, free = zip(*replies.values(), strict=True)
        self._memory: tuple[int, int] = sum(used), min(free) * len(free)  # the fullest rank decides
