"""Many calls on one gRPC stream, matched to their responses by id, from any number of threads or tasks."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import math
import os
import queue
import threading
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import grpc

from gausscore._blocking_transport import BlockingTransport
from gausscore._calls import STREAM, Call, Inbox
from gausscore._channels import Channel
from gausscore._retries import Failure, Retries
from gausscore.errors import Cancelled, Error, Unavailable
from gausscore.v1.codec import CHUNK_BYTES

T = TypeVar("T")


class _OpenStream:
    """One open stream, and the futures of the calls that wait on it."""

    def __init__(self, channel: Channel, outbox: Any) -> None:
        self.channel, self.outbox = channel, outbox
        self.rpc: Any = None
        self.listener: object = None  # the event loop keeps only a weak reference to a task
        self.waiting: dict[int, Any] = {}
        self.failure: Error | None = None
        self._inbox = Inbox()

    def deliver(self, message: Any) -> None:
        if received := self._inbox.add(message):
            for response in (received[0], *received[0].more):
                if (future := self.waiting.pop(response.id, None)) and not future.done():
                    future.set_result((response, received[1]))

    def bundle(self, request: Any) -> Any:
        """Add the requests that wait in the outbox to this one, as its `more`. None stands for the stream's end."""
        size = 0 if request is None or self.outbox.empty() else request.ByteSize()
        while 0 < size < CHUNK_BYTES and not self.outbox.empty():
            if (following := self.outbox.get_nowait()) is None:
                return None
            request.more.append(following)
            size += following.ByteSize()
        return request

    def fail(self, failure: Error) -> None:
        self.failure = self.failure or failure
        self.outbox.put_nowait(None)
        while self.waiting:
            _, future = self.waiting.popitem()
            if not future.done():
                future.set_exception(self.failure)


class _Stream:
    """Small queries go on the stream, which reopens after a failure. Other calls are sent on their own.

    So is a query whose stream loses its server, since a call on its own is retried, and can find another replica.
    Once the client changes the model, its queries must reach the server that took the change, and use a new stream.
    """

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._numbers = itertools.count()
        self._open_streams: dict[tuple[bool, str | None], _OpenStream] = {}
        self._closed = False

    def _open(self, channel: Channel, arguments: dict[str, Any]) -> _OpenStream:
        raise NotImplementedError

    def _post(self, call: Call[T], timeout: float | None, future: Any) -> Call[T]:
        """Send a call, whose response will resolve `future`, and return it as it travels."""
        key = call.sticky, self._transport.affinity.wanted() if call.sticky else None
        stream = self._open_streams.get(key)
        if stream is None or stream.failure:
            channel, _ = self._transport.route(call.sticky)
            arguments = self._transport.connection.arguments(STREAM, None, key[1])
            stream = self._open_streams[key] = self._open(channel, arguments)
        call = call.on_stream(next(self._numbers), timeout)
        stream.waiting[call.request.id] = future
        stream.outbox.put_nowait(call.request)
        return call

    def _ended(self, error: grpc.RpcError | None) -> Error:
        failure = Failure.of(error, self._transport.connection.target).error if error else None
        # A stopping server cancels the streams that it has not begun.
        return Unavailable("the server ended the stream") if failure is None or type(failure) is Cancelled else failure

    def _carries(self, call: Call[Any]) -> bool:
        return not self._closed and bool(call.method.stream_field) and not call.is_large()

    def _close_all(self) -> None:
        self._closed = True
        for stream in self._open_streams.values():
            stream.fail(Cancelled("the stream is closed"))
            stream.rpc.cancel()


class BlockingStream(_Stream):
    def __init__(self, transport: BlockingTransport) -> None:
        super().__init__(transport)
        self._lock, self._process = threading.Lock(), os.getpid()

    def send(self, call: Call[T]) -> T:
        retries = Retries(call, self._transport.connection)
        if self._process == os.getpid() and self._carries(call):  # a forked child has none of the stream's threads
            future: concurrent.futures.Future[Any] = concurrent.futures.Future()
            with self._lock:
                if self._closed:
                    raise Cancelled("the stream is closed")
                posted = self._post(call, retries.timeout, future)
            try:
                with contextlib.suppress(Unavailable):
                    return posted.read(*future.result(retries.remaining()))
            except concurrent.futures.TimeoutError:
                raise retries.expired() from None
        return self._transport.send(call, retries)  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._close_all()

    def _open(self, channel: Channel, arguments: dict[str, Any]) -> _OpenStream:
        stream = _OpenStream(channel, queue.SimpleQueue())
        requests = iter(lambda: stream.bundle(stream.outbox.get()), None)
        stream.rpc = self._transport.start(channel, channel.stub(STREAM), requests, arguments)
        channel.unanswered[stream] = math.inf
        threading.Thread(target=self._listen, args=(stream,), name="gausscore-stream", daemon=True).start()
        return stream

    def _listen(self, stream: _OpenStream) -> None:
        failure = self._ended(None)
        try:
            for message in stream.rpc:
                with self._lock:
                    stream.deliver(message)
        except grpc.RpcError as error:
            failure = self._ended(error)
        finally:
            stream.channel.was_abandoned = True
            del stream.channel.unanswered[stream]
            with self._lock:
                stream.fail(failure)


class AsyncStream(_Stream):
    async def send(self, call: Call[T]) -> T:
        retries = Retries(call, self._transport.connection)
        if self._carries(call):
            loop = asyncio.get_running_loop()
            future, timeout = loop.create_future(), retries.timeout
            posted = self._post(call, timeout, future)

            def expire() -> None:
                if not future.done():
                    future.set_exception(retries.expired())

            timer = None if timeout is None else loop.call_later(timeout, expire)
            try:
                with contextlib.suppress(Unavailable):
                    return posted.read(*await future)
            finally:
                if timer:
                    timer.cancel()
        return await self._transport.send(call, retries)  # type: ignore[no-any-return]

    def close(self) -> None:
        self._transport.has_cancelled = True
        self._close_all()

    def _open(self, channel: Channel, arguments: dict[str, Any]) -> _OpenStream:
        stream = _OpenStream(channel, asyncio.Queue())

        async def requests() -> AsyncIterator[Any]:
            while (request := stream.bundle(await stream.outbox.get())) is not None:
                yield request

        stream.rpc = channel.stub(STREAM)(requests(), **arguments)
        stream.listener = asyncio.create_task(self._listen(stream))
        return stream

    async def _listen(self, stream: _OpenStream) -> None:
        failure = self._ended(None)
        try:
            async for message in stream.rpc:
                stream.deliver(message)
        except grpc.RpcError as error:
            failure = self._ended(error)
        finally:
            stream.fail(failure)
