"""Many calls on one gRPC stream, matched to their responses by id, from any number of threads or tasks."""

import asyncio
import concurrent.futures
import dataclasses
import itertools
import os
import queue
import threading
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import grpc

from gausscore._calls import STREAM, Call, Inbox, translate
from gausscore._transports import BlockingTransport
from gausscore.errors import Cancelled, DeadlineExceeded, Error, Unavailable
from gausscore.v1.codec import CHUNK_BYTES

T = TypeVar("T")


class _Line:
    """One open stream, and the futures of the calls that wait on it."""

    def __init__(self, outbox: Any) -> None:
        self.outbox = outbox
        self.rpc: Any = None
        self.waiting: dict[int, Any] = {}
        self.failure: Error | None = None
        self._inbox = Inbox()

    def deliver(self, message: Any) -> None:
        if received := self._inbox.add(message):
            for response in (received[0], *received[0].more):
                if (future := self.waiting.pop(response.id, None)) and not future.done():
                    future.set_result((response, received[1]))

    def bundle(self, request: Any) -> Any:
        """A request from the outbox, with those behind it as `more`; None, as in the outbox, ends the stream."""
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
    """Small queries go on the stream, which reopens after a failure; other calls go their usual way.

    So does a query whose stream loses its server, since the usual way retries, and finds another replica.
    """

    def __init__(self, transport: Any, sticky: bool) -> None:
        self._transport, self._sticky = transport, sticky
        self._numbers = itertools.count()
        self._line: _Line | None = None
        self._closed = False

    def _open(self) -> _Line:
        raise NotImplementedError

    def _post(self, call: Call[T], future: Any) -> tuple[Call[T], float | None]:
        """Send a call, whose response will resolve `future`; return it as it travels, with its timeout."""
        if self._line is None or self._line.failure:
            self._line = self._open()
        timeout = self._transport.connection.deadline(call)
        call = call.on_stream(next(self._numbers), timeout)
        self._line.waiting[call.request.id] = future
        self._line.outbox.put_nowait(call.request)
        return call, timeout

    def _start(self, requests: Any) -> Any:
        return self._transport.stub(STREAM, self._sticky)(requests, **self._transport.connection.arguments(None))

    def _ended(self, error: grpc.RpcError | None) -> Error:
        failure = translate(error, self._transport.connection.target) if error else None
        # A stopping server cancels the streams that it has not begun.
        return Unavailable("the server ended the stream") if failure is None or type(failure) is Cancelled else failure

    def _carries(self, call: Call[Any]) -> bool:
        return not self._closed and bool(call.method.stream_field) and not call.is_large()

    def _hang_up(self) -> None:
        self._closed = True
        if self._line:
            self._line.fail(Cancelled("the stream is closed"))
            self._line.rpc.cancel()


def _remainder(call: Call[T], timeout: float | None, start: float) -> Call[T]:
    """A call, with what is left of its time."""
    return call if timeout is None else dataclasses.replace(call, timeout=timeout - (time.monotonic() - start))


class BlockingStream(_Stream):
    def __init__(self, transport: BlockingTransport, sticky: bool) -> None:
        super().__init__(transport, sticky)
        self._lock, self._process = threading.Lock(), os.getpid()

    def send(self, call: Call[T]) -> T:
        if not self._carries(call) or self._process != os.getpid():  # a forked child has none of the stream's threads
            return self._transport.send(call)  # type: ignore[no-any-return]
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        start = time.monotonic()
        with self._lock:
            posted, timeout = self._post(call, future)
        try:
            return posted.read(*future.result(timeout))
        except Unavailable:
            return self._transport.send(_remainder(call, timeout, start))  # type: ignore[no-any-return]
        except concurrent.futures.TimeoutError:
            raise DeadlineExceeded(f"no answer within {timeout} s") from None

    def close(self) -> None:
        if self._process == os.getpid():
            with self._lock:
                self._hang_up()

    def _open(self) -> _Line:
        line = _Line(queue.SimpleQueue())
        line.rpc = self._start(iter(lambda: line.bundle(line.outbox.get()), None))
        threading.Thread(target=self._listen, args=(line,), name="gausscore-stream", daemon=True).start()
        return line

    def _listen(self, line: _Line) -> None:
        failure = self._ended(None)
        try:
            for message in line.rpc:
                with self._lock:
                    line.deliver(message)
        except grpc.RpcError as error:
            failure = self._ended(error)
        finally:
            with self._lock:
                line.fail(failure)


class AsyncStream(_Stream):
    async def send(self, call: Call[T]) -> T:
        if not self._carries(call):
            return await self._transport.send(call)  # type: ignore[no-any-return]
        loop = asyncio.get_running_loop()
        future, start = loop.create_future(), time.monotonic()
        posted, timeout = self._post(call, future)

        def expire() -> None:
            if not future.done():
                future.set_exception(DeadlineExceeded(f"no answer within {timeout} s"))

        timer = None if timeout is None else loop.call_later(timeout, expire)
        try:
            return posted.read(*await future)
        except Unavailable:
            return await self._transport.send(_remainder(call, timeout, start))  # type: ignore[no-any-return]
        finally:
            if timer:
                timer.cancel()

    def close(self) -> None:
        self._hang_up()

    def _open(self) -> _Line:
        line = _Line(asyncio.Queue())

        async def requests() -> AsyncIterator[Any]:
            while (request := line.bundle(await line.outbox.get())) is not None:
                yield request

        line.rpc = self._start(requests())
        self._listener = asyncio.create_task(self._listen(line))
        return line

    async def _listen(self, line: _Line) -> None:
        failure = self._ended(None)
        try:
            async for message in line.rpc:
                line.deliver(message)
        except grpc.RpcError as error:
            failure = self._ended(error)
        finally:
            line.fail(failure)
