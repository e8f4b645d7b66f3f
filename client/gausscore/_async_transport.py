"""Sending a `Call` from an event loop. `_channels.py` and `_retries.py` make every decision."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from gausscore._affinity import Affinity
from gausscore._blocking_transport import CLOSING_SECONDS, OVERDUE_SECONDS, BlockingTransport
from gausscore._calls import Call, Inbox, serialise
from gausscore._channels import Channel, Channels
from gausscore._connection import Connection
from gausscore._forks import PING, starting_asyncio
from gausscore._retries import Failure, Retries, whole

T = TypeVar("T")
_SETTLE_SECONDS = 0.025
_STUCK_SECONDS = 2.0  # a call that outlives its deadline by this much is behind a connection that takes no more


class AsyncTransport(Channels):
    def __init__(self, connection: Connection, affinity: Affinity | None = None) -> None:
        super().__init__(connection, affinity)
        self.blocking = BlockingTransport(connection, self.affinity)
        """For calls from a thread, which must go on while the event loop is busy."""
        self.has_cancelled = False
        self._interrupts: dict[Callable[[], None], object] = {}  # of the calls in flight, with their event loops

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
        """Make the attempts at a call, which `close` and the deadline interrupt by cancelling the caller's task."""
        retries, loop = retries or Retries(call, self.connection), asyncio.get_running_loop()
        task: Any = asyncio.current_task()
        interrupted = False

        def interrupt() -> None:
            nonlocal interrupted
            interrupted = interrupted or task.cancel()

        timeout = retries.remaining()
        timer = loop.call_later(timeout + OVERDUE_SECONDS, interrupt) if timeout else None
        self._interrupts[interrupt] = loop
        try:
            return await self._send(call.as_sent(), retries)
        except asyncio.CancelledError:
            self.has_cancelled = True
            if not interrupted or getattr(task, "cancelling", int)() > 1:  # Python counts cancellations from 3.11 on
                raise
            self.check_open()
            raise retries.expired() from None
        finally:
            del self._interrupts[interrupt]
            if timer:
                timer.cancel()
            if interrupted and hasattr(task, "uncancel"):
                task.uncancel()

    async def _send(self, call: Call[T], retries: Retries) -> T:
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
            else:
                self._succeeded(channel, wanted, trailers)
                return call.read(*response)

    async def _ping(self, channel: Channel, timeout: float | None) -> Any:
        try:
            return await channel.grpc.unary_unary(PING)(b"", timeout=timeout)
        except grpc.RpcError as error:
            return error

    async def _attempt(self, channel: Channel, call: Call[T], arguments: dict[str, Any]) -> tuple[Any, Any]:
        """A call's response with its payload, and its trailers if it is a change."""
        method, stub = call.method, channel.stub(call.method)
        reply = stub(**arguments) if method.streams_in else stub(call.request, **arguments)
        writer = asyncio.create_task(_write(reply, call.requests())) if method.streams_in else None
        try:
            if method.streams_out:
                inbox = Inbox(call.on_progress)
                async for message in reply:
                    inbox.add(message)
                response = whole(inbox.latest)
            else:
                response = whole(await reply), None
            return response, await reply.trailing_metadata() if method.needs_admin else None
        finally:
            reply.cancel()
            if writer:
                writer.cancel()

    async def close(self) -> None:
        if self.closed:
            return
        self.blocking.close()
        channels = self._release()
        for interrupt, loop in self._interrupts.copy().items():
            if loop is self._owner():
                interrupt()
                self.has_cancelled = True
        # gRPC reports the end of a cancelled call a moment later, and logs an error if the event loop has gone by then.
        # It has no way to wait for that, so a pause and a round trip on each channel give it the time.
        if self.has_cancelled:
            await asyncio.sleep(_SETTLE_SECONDS)
        pings = asyncio.gather(*(self._ping(channel, CLOSING_SECONDS) for channel in channels))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(pings, _STUCK_SECONDS)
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
