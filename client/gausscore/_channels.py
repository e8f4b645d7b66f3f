"""A client's gRPC channels: opened on first use in each process or event loop, and replaced when they keep failing."""

import threading
import time
import weakref
from typing import Any

from gausscore._affinity import Affinity
from gausscore._calls import Call, stub
from gausscore._connection import Connection
from gausscore._retries import Failure, Retries
from gausscore.errors import Cancelled, DeadlineExceeded, Unavailable
from gausscore.v1.methods import Method
from gausscore.v1.targets import SERVER_HEADER

_QUIET_SECONDS = 1.0  # no server restarts faster
_FAILING_SECONDS = 0.1  # a channel that has failed for this long is replaced
_BUFFERED_BYTES = 32 << 10  # what any TCP connection takes in without the other end reading
_NOT_SERVING = b"\x08\x02"  # a serialised HealthCheckResponse


class Channel:
    """A gRPC channel with its stubs. Once it is replaced, it stays open for as long as a call refers to it."""

    def __init__(self, grpc_channel: Any, owner: object, sticky: bool) -> None:
        self.grpc, self.owner, self.sticky = grpc_channel, owner, sticky
        self.answered: float | None = None
        self.failing_since: float | None = None
        self.passed: Channel | None = None
        """The previous channel of a search, kept open so that a balancer that counts connections picks another."""
        self.unanswered: dict[object, float] = {}
        """The size of each request in flight."""
        self.was_abandoned = False
        """Whether a call has been given up since the last answer, so that its request may still wait to be sent."""
        self._stubs: dict[Method, Any] = {}

    def stub(self, method: Method) -> Any:
        return self._stubs.get(method) or self._stubs.setdefault(method, stub(self.grpc, method))

    def may_be_full(self) -> bool:
        """Whether the connection could be stuck in a write, if the server has stopped reading.

        gRPC does not end a call that waits behind such a write, even at its deadline.
        """
        return self.was_abandoned or sum(self.unanswered.copy().values()) > _BUFFERED_BYTES

    def needs_check(self, call: Call[Any]) -> bool:
        """Whether to check the server's health before sending a call.

        gRPC checks health only on a channel that balances. And a call that cannot be sent twice should not be the one
        to find out that the server has gone.
        """
        if self.answered is None:
            return self.sticky or not call.method.retry
        return not call.method.retry and time.monotonic() - self.answered > _QUIET_SECONDS


class Channels:
    """What the blocking and the asyncio transport share, which is everything except how they wait.

    There are two channels. Most calls go on one that balances over the target's ready addresses. Sticky calls go on
    one that stays with a single server, which the affinity names once the client has written to it.
    """

    def __init__(self, connection: Connection, affinity: Affinity | None = None) -> None:
        self.connection, self.affinity = connection, affinity or Affinity()
        self.closed = False
        self._current: dict[tuple[object, bool], Channel] = {}
        self._opened: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._locks: dict[object, threading.Lock] = {}  # by owner, as a fork could copy a lock that is held

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.connection, self.affinity)

    def _owner(self) -> object:
        """The process or the event loop of the caller. Neither can use another's channels."""
        raise NotImplementedError

    def _open(self, sticky: bool, shuffle: bool) -> Any:
        raise NotImplementedError

    def check_open(self) -> None:
        if self.closed:
            raise Cancelled("the client is closed")

    def route(self, sticky: bool) -> tuple[Channel, str | None]:
        """The channel for a call, and the id of the server that the call must reach, if it matters."""
        self.check_open()
        key = self._owner(), sticky
        channel = self._current.get(key)
        if channel is None:
            with self._lock():
                channel = self._current.get(key) or self._new(sticky)
        return channel, self.affinity.wanted() if sticky else None

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(self._owner(), threading.Lock())

    def _new(self, sticky: bool, shuffle: bool = False) -> Channel:
        self.check_open()
        channel = Channel(self._open(sticky, shuffle), self._owner(), sticky)
        self._current[channel.owner, sticky] = channel
        self._opened.add(channel)
        return channel

    def _check_health(self, response: Any) -> None:
        """Raise unless the server may be sent a call. `response` is its health, or the error of asking for it."""
        if response == _NOT_SERVING:
            error = Unavailable(f"the server at {self.connection.target} is not ready: starting, stopping or failed")
            raise Failure(error, begun=False, declined=True)
        if isinstance(response, Exception):
            failure = Failure.of(response, self.connection.target)
            if isinstance(failure.error, DeadlineExceeded):
                raise failure
            if isinstance(failure.error, Unavailable | Cancelled):  # others may come from a proxy that hides health
                raise Failure(Unavailable(str(failure.error)), begun=False)

    def _succeeded(self, channel: Channel, wanted: str | None, trailers: Any) -> None:
        channel.answered, channel.failing_since, channel.passed = time.monotonic(), None, None
        channel.was_abandoned = False
        if trailers and channel.sticky and (server := dict(tuple(trailers)).get(SERVER_HEADER)):
            self.affinity.wrote_to(server)
        elif wanted:
            self.affinity.found()

    def _failed(self, channel: Channel, wanted: str | None, retries: Retries, error: Exception) -> float:
        """The seconds to wait before the next attempt. If there is to be none, it raises the call's error."""
        self.check_open()
        failure = error if isinstance(error, Failure) else Failure.of(error, self.connection.target)
        channel.was_abandoned |= isinstance(failure.error, DeadlineExceeded | Cancelled)
        other = None
        if wanted and not failure.begun and failure.server != wanted and (failure.server or channel.passed):
            other = failure.server or "unreachable"
        if isinstance(failure.error, Unavailable):
            now = time.monotonic()
            since = channel.failing_since or now
            channel.answered, channel.failing_since = None, since
            if other or failure.declined or now - since > _FAILING_SECONDS:
                self._replace(channel, failure.declined or bool(other), other)
        try:
            return retries.pause_after(failure, searching=bool(other))
        except Exception as final:
            raise final from None

    def _replace(self, channel: Channel, shuffle: bool, other: str | None) -> None:
        """Open a new channel in place of this one, unless another call has. It may lead to another replica."""
        with self._lock():
            if self._current.get((channel.owner, channel.sticky)) is channel:
                following = self._new(channel.sticky, shuffle)
                if other:
                    following.passed = channel if self.affinity.search_past(other) else None

    def _release(self) -> list[Channel]:
        """Mark the client closed, and return the channels that the caller must close."""
        with self._lock():
            self.closed = True
            return [channel for channel in self._opened if channel.owner == self._owner()]
