"""Sending a `Call` and waiting for it: the only code that differs between the blocking client and the asyncio one."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import grpc

from gausscore._affinity import Affinity
from gausscore._calls import Call, Inbox, serialise
from gausscore._channels import Channel, Channels
from gausscore._connection import Connection
from gausscore._forks import PING, gate, starting_asyncio, starting_grpc
from gausscore._retries import Failure, Retries
from gausscore.errors import Cancelled
from gausscore.v1.methods import Method

T = TypeVar("T")
_CLOSING_SECONDS = 0.1


class BlockingTransport(Channels):
    @property
    def blocking(self) -> "BlockingTransport":
        return self

    def _owner(self) -> object:
        return os.getpid()

    def _open(self, sticky: bool, shuffle: bool) -> Any:
        with starting_grpc():
            return self.connection.open(grpc, sticky, shuffle)

    def send(self, call: Call[T], retries: Retries | None = None) -> T:
        retries, call = retries or Retries(call, self.connection), call.as_sent()
        while True:
            channel, wanted = self.route(call.sticky)
            try:
                if channel.needs_check(call):
                    self._check_health(self._ping(channel, retries))
                arguments = self.connection.arguments(call.method, retries.remaining(), wanted)
                response, trailers = self._attempt(channel, call, arguments)
            except (grpc.RpcError, Failure) as error:
                time.sleep(self._failed(channel, wanted, retries, error))
            else:
                self._succeeded(channel, wanted, trailers)
                return call.read(*response)

    def start(self, channel: Channel, method: Method, requests: Iterator[Any], arguments: dict[str, Any]) -> Any:
        """Begin a streaming call."""
        stub = channel.stub(method)
        with gate:  # so that no fork comes between the two
            reply = self._invoke(stub if method.streams_out else stub.future, requests, arguments)
            gate.follow(reply, channel.grpc)
        return reply

    def _invoke(self, stub: Any, request: Any, arguments: dict[str, Any]) -> Any:
        try:
            return stub(request, **arguments)
        except ValueError:
            self.check_open()  # another thread may have closed the channel
            raise

    def _ping(self, channel: Channel, retries: Retries) -> Any:
        try:
            with gate:
                return self._invoke(channel.grpc.unary_unary(PING), b"", {"timeout": retries.remaining()})
        except grpc.RpcError as error:
            return error

    def _attempt(self, channel: Channel, call: Call[T], arguments: dict[str, Any]) -> tuple[Any, Any]:
        """A call's response with its payload, and its trailers if it is a change."""
        method = call.method
        if not (method.streams_in or method.streams_out):
            with gate:
                if not method.needs_admin:
                    return (self._invoke(channel.stub(method), call.request, arguments), None), None
                response, reply = self._invoke(channel.stub(method).with_call, call.request, arguments)
            return (response, None), reply.trailing_metadata()
        inbox = Inbox(call.on_progress)
        reply = self.start(channel, method, call.requests() if method.streams_in else call.request, arguments)
        try:
            response = inbox.last(map(inbox.add, reply)) if method.streams_out else (reply.result(), None)
            return response, reply.trailing_metadata() if method.needs_admin else None
        except grpc.FutureCancelledError:
            raise Cancelled("the call was cancelled") from None
        finally:
            reply.cancel()  # after an interrupt, the server can stop working

    def close(self) -> None:
        for channel in self._release():
            channel.grpc.close()


class AsyncTransport(Channels):
    def __init__(self, connection: Connection, affinity: Affinity | None = None) -> None:
        super().__init__(connection, affinity)
        self.blocking = BlockingTransport(connection, self.affinity)
        """For calls from a thread, which must go on while the event loop is busy."""
        self._running: dict[Any, Channel] = {}

    def _owner(self) -> object:
        return asyncio.get_running_loop()

    def _open(self, sticky: bool, shuffle: bool) -> Any:
        # Let go of the channels of loops that have ended, or every `asyncio.run` would leave a connection open.
        for key in self._current.copy():
            if isinstance(key[0], asyncio.AbstractEventLoop) and key[0].is_closed():
                self._current.pop(key, None)
                self._locks.pop(key[0], None)
        with starting_asyncio():
            return self.connection.open(grpc.aio, sticky, shuffle)

    async def send(self, call: Call[T], retries: Retries | None = None) -> T:
        retries, call = retries or Retries(call, self.connection), call.as_sent()
        while True:
            channel, wanted = self.route(call.sticky)
            try:
                if channel.needs_check(call):
                    self._check_health(await self._ping(channel, retries.remaining()))
                    self.check_open()
                arguments = self.connection.arguments(call.method, retries.remaining(), wanted)
                response, trailers = await self._attempt(channel, call, arguments)
            except (grpc.RpcError, Failure) as error:
                await asyncio.sleep(self._failed(channel, wanted, retries, error))
            except asyncio.CancelledError:
                # gRPC raises this in the calls that `close` ends, though nobody has cancelled their tasks.
                if self.closed and not getattr(asyncio.current_task(), "cancelling", int)():
                    raise Cancelled("the client is closed") from None
                raise
            else:
                self._succeeded(channel, wanted, trailers)
                return call.read(*response)

    async def _ping(self, channel: Channel, timeout: float | None) -> Any:
        reply = channel.grpc.unary_unary(PING)(b"", timeout=timeout)
        self._running[reply] = channel
        try:
            return await reply
        except grpc.RpcError as error:
            return error
        finally:
            del self._running[reply]

    async def _attempt(self, channel: Channel, call: Call[T], arguments: dict[str, Any]) -> tuple[Any, Any]:
        """A call's response with its payload, and its trailers if it is a change."""
        method, stub = call.method, channel.stub(call.method)
        reply = stub(**arguments) if method.streams_in else stub(call.request, **arguments)
        writer = asyncio.create_task(_write(reply, call.requests())) if method.streams_in else None
        self._running[reply] = channel
        try:
            if method.streams_out:
                inbox = Inbox(call.on_progress)
                response = inbox.last([inbox.add(message) async for message in reply])
            else:
                response = await reply, None
            return response, await reply.trailing_metadata() if method.needs_admin else None
        finally:
            del self._running[reply]
            reply.cancel()
            if writer:
                writer.cancel()

    async def close(self) -> None:
        if self.closed:
            return
        self.blocking.close()
        channels = self._release()
        for reply, channel in self._running.copy().items():
            if channel in channels:
                reply.cancel()
        # gRPC reports the end of a cancelled call a moment later, and logs an error if the event loop has gone by then.
        # A round trip on each channel gives it that moment.
        await asyncio.gather(*(self._ping(channel, _CLOSING_SECONDS) for channel in channels))
        for channel in channels:
            await channel.grpc.close()


async def _write(reply: Any, requests: Iterator[Any]) -> None:
    """Send a call's messages. If the call ends early, its reader learns why from its status.

    This goes beneath `reply.write`, which on a failure replaces the server's status by INTERNAL. A server that refuses
    a large request does so while it is still being written, and the caller would not be told the reason.
    """
    with contextlib.suppress(grpc.RpcError, grpc.aio.InternalError):
        await reply.wait_for_connection()
        for request in requests:
            await reply._cython_call.send_serialized_message(serialise(request))
        await reply.done_writing()
