"""Sending a `Call`: the only code that differs between the blocking client and the asyncio one."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from gausscore._calls import Call, Inbox, stub, translate
from gausscore._connection import Connection, is_retried
from gausscore._forks import PING, gate, starting_asyncio
from gausscore.errors import Cancelled, Error, Internal, ResourceExhausted
from gausscore.v1.methods import Method

T = TypeVar("T")
_QUIET_SECONDS = 1.0  # no server restarts faster
_CONNECT_SECONDS = 3.0  # about what the retries of other calls add up to


class _Transport:
    """Channels, opened on first use in each process or event loop, as neither can use another's."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.closed = False
        self._channels: dict[tuple[object, bool], Any] = {}
        self._stubs: dict[tuple[object, bool, Method], Any] = {}
        self._answered = {False: 0.0, True: 0.0}  # when each channel last got a response

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.connection,)

    def _owner(self) -> object:
        raise NotImplementedError

    def _open(self, sticky: bool) -> Any:
        raise NotImplementedError

    def _guard(self, invoke: Any, channel: Any, streams: tuple[bool, bool]) -> Any:
        return invoke

    def _channel(self, sticky: bool) -> Any:
        self._check_open()
        key = self._owner(), sticky
        return self._channels.get(key) or self._channels.setdefault(key, self._open(sticky))

    def _check_open(self) -> None:
        if self.closed:
            raise Cancelled("the client is closed")

    def stub(self, method: Method, sticky: bool) -> Any:
        self._check_open()
        key = self._owner(), sticky, method
        if key not in self._stubs:
            channel = self._channel(sticky)
            self._stubs[key] = self._guard(stub(channel, method), channel, (method.streams_in, method.streams_out))
        return self._stubs[key]

    def _ping(self, call: Call[T]) -> Callable[[], Any] | None:
        """What waits for a connection, ahead of a call that would fail at once while the channel finds its server."""
        if is_retried(call) or time.monotonic() - self._answered[call.sticky] < _QUIET_SECONDS:
            return None
        channel = self._channel(call.sticky)
        ping = self._guard(channel.unary_unary(PING), channel, (False, False))
        timeout = min(_CONNECT_SECONDS, self.connection.deadline(call) or _CONNECT_SECONDS)
        return lambda: ping(b"", timeout=timeout, wait_for_ready=True)

    def _start(self, call: Call[T]) -> tuple[Call[T], Any]:
        """The call as it travels, and what its stub returns."""
        if call.method.stream_field and call.is_large():
            call = call.on_stream()
        request = call.requests() if call.method.streams_in else call.request
        arguments = self.connection.arguments(self.connection.deadline(call))
        return call, self.stub(call.method, call.sticky)(request, **arguments)

    def _read(self, call: Call[T], response: Any) -> T:
        if response is None:
            raise Internal("the server ended the call without a whole response")
        self._answered[call.sticky] = time.monotonic()
        return call.read(*response)

    def _failure(self, call: Call[T], error: Any) -> Error:
        if error.code() == grpc.StatusCode.CANCELLED and call.method.stream_field and not self.closed:
            # gRPC itself cancels calls when more of them arrive than the server can even read.
            return ResourceExhausted("the server is busy: it turned the call away unread; try again shortly")
        return translate(error, self.connection.target)

    def _release(self) -> list[Any]:
        self.closed = True
        return [channel for (owner, _), channel in self._channels.copy().items() if owner == self._owner()]


class BlockingTransport(_Transport):
    def _owner(self) -> object:
        return os.getpid()

    def _open(self, sticky: bool) -> Any:
        with gate:
            return self.connection.open(grpc, sticky)

    def _guard(self, invoke: Any, channel: Any, streams: tuple[bool, bool]) -> Any:
        """A stub that a fork can interrupt safely. A streamed request with one response gives a future."""
        start = invoke.future if streams == (True, False) else invoke

        def guarded(request: Any, **arguments: Any) -> Any:
            try:
                with gate:
                    reply = start(request, **arguments)
                    if any(streams):
                        gate.follow(reply, channel)
            except ValueError:
                self._check_open()  # another thread may have closed the channel
                raise
            return reply

        return guarded

    def send(self, call: Call[T]) -> T:
        if ping := self._ping(call):
            with contextlib.suppress(grpc.RpcError):  # the call itself will say what is wrong
                ping()
        try:
            call, reply = self._start(call)
            streams = call.method.streams_in, call.method.streams_out
            if not any(streams):
                return self._read(call, (reply, None))
            inbox, response = Inbox(call.on_progress), None
            try:
                if not streams[1]:
                    return self._read(call, (reply.result(), None))
                for message in reply:
                    response = inbox.add(message)
            finally:
                reply.cancel()  # after an interrupt, the server can stop working
        except grpc.RpcError as error:
            raise self._failure(call, error) from None
        return self._read(call, response)

    def close(self) -> None:
        for channel in self._release():
            channel.close()


class AsyncTransport(_Transport):
    def _owner(self) -> object:
        return asyncio.get_running_loop()

    def _open(self, sticky: bool) -> Any:
        with starting_asyncio():
            channel = self.connection.open(grpc.aio, sticky)
        self._forget_ended_loops()
        return channel

    def _forget_ended_loops(self) -> None:
        """Let go of their channels, or every `asyncio.run` would leave a connection open."""
        tables: list[dict[Any, Any]] = [self._stubs, self._channels]
        for table in tables:
            for key in table.copy():
                if key[0].is_closed():
                    table.pop(key, None)

    async def send(self, call: Call[T]) -> T:
        if ping := self._ping(call):
            with contextlib.suppress(grpc.RpcError):
                await ping()
        try:
            call, reply = self._start(call)
            if not call.method.streams_out:
                return self._read(call, (await reply, None))
            inbox, response = Inbox(call.on_progress), None
            try:
                async for message in reply:
                    response = inbox.add(message)
            finally:
                reply.cancel()
        except grpc.RpcError as error:
            raise self._failure(call, error) from None
        return self._read(call, response)

    async def close(self) -> None:
        for channel in self._release():
            await channel.close()
