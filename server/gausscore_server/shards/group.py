"""The group of torchrun's processes. Process rank 0 sends commands and the others reply, until any of them is lost."""

import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gausscore.errors import Unavailable
from gausscore_server.shards.shard import Shard, execute, results

if TYPE_CHECKING:
    from gausscore_server.shards.channel import Channel

T = TypeVar("T")


class RankGroup(Collector):
    """A group that has lost a rank never answers again: its processes end, and torchrun starts new ones."""

    def __init__(self, shard: Shard, channels: "dict[str, Channel]") -> None:
        self.shard, self.lost = shard, threading.Event()
        self.reason = ""
        self._numbers = itertools.count()
        # For each rank, the numbers that it may forget. This is the one kind of queue that a finaliser may use.
        self._dropped = [queue.SimpleQueue[int]() for _ in range(shard.info.size)]
        self._channels, self._locks = channels, {name: threading.Lock() for name in channels}

    def number(self, owner: object, ranks: Iterable[int]) -> int:
        """A number for the ranks' parts of a table or a scan. Once `owner` is gone, their next command frees those."""
        number = next(self._numbers)
        weakref.finalize(owner, self._drop, number, ranks)
        return number

    def _drop(self, number: int, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self._dropped[rank].put(number)

    def _take_dropped(self, rank: int) -> Iterator[int]:
        with contextlib.suppress(queue.Empty):
            while True:
                yield self._dropped[rank].get_nowait()

    def ask(self, name: str, method: Callable[..., T], arguments: Mapping[int, Sequence[Any]]) -> dict[int, T]:
        """On rank 0: call a method of `Shard` on these ranks at once, each with its arguments. All answer, or none."""
        commands = {rank: [method.__name__, [*self._take_dropped(rank)], *each] for rank, each in arguments.items()}
        self.check()
        if commands.keys() <= {0}:
            return results({rank: execute(self.shard, command) for rank, command in commands.items()})
        with self._locks[name]:
            self.check()
            try:
                self._channels[name].send_commands(commands)
                own = execute(self.shard, commands[0]) if 0 in commands else None
                outcomes: dict[int, Any] = {0: own, **self._channels[name].receive_replies()}
            except Exception as error:
                self.lose(error)
        self.check()
        return results({rank: outcomes[rank] for rank in commands})

    def follow(self) -> None:
        """On the other ranks: start to carry out rank 0's commands."""
        for name, channel in self._channels.items():
            threading.Thread(target=self._follow, args=[channel], name=f"gausscore-{name}", daemon=True).start()

    def _follow(self, channel: "Channel") -> None:
        try:
            while True:
                command = channel.receive_command()
                channel.send_reply(command and execute(self.shard, command))
        except Exception as error:
            self.lose(error)

    def lose(self, error: Exception) -> None:
        self.reason = self.reason or f"{type(error).__name__}: {error}".splitlines()[0]
        self.lost.set()

    def check(self) -> None:
        if self.lost.is_set():
            raise Unavailable("one of the server's ranks has failed; try again once they have restarted")

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, counter, meaning in (
            ("collectives", "collectives", "Scatters and gathers among the ranks."),
            ("transfers", "transfers", "Point-to-point transfers, of what did not fit a collective's frame."),
            ("sent_bytes", "sent", "Bytes from rank 0 to the other ranks."),
            ("received_bytes", "received", "Bytes from the other ranks to rank 0."),
        ):
            family = CounterMetricFamily(f"gausscore_shard_{name}", meaning, labels=["channel"])
            for label, channel in self._channels.items():
                family.add_metric([label], getattr(channel, counter))
            yield family
