"""One call's traffic: its request and payload coming in, and its responses going out, with no wait unbounded."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from gausscore.errors import Cancelled, DeadlineExceeded, InvalidArgument
from gausscore.v1 import frames
from gausscore.v1.codec import CHUNK_BYTES, Assembly, Buffer, Packer
from gausscore.v1.model_service_pb2 import ModelRef
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.models.model import Model

T = TypeVar("T")
Handler: TypeAlias = Callable[["Exchange", Any], Awaitable[Any]]
"""From a request to its response, whose tensors go through the exchange's packer."""


class TimeLimit:
    """Fails its block with DeadlineExceeded after some seconds, if above zero; `wait_for` would cost a task."""

    __slots__ = ("_expired", "_problem", "_seconds", "_setting", "_timer")

    def __init__(self, seconds: float, problem: str, setting: str) -> None:
        self._seconds, self._problem, self._setting = seconds, problem, setting
        self._expired = False

    def __enter__(self) -> None:
        delay = self._seconds if 0 < self._seconds < 1e8 else 1e8
        self._timer = asyncio.get_running_loop().call_later(delay, self._expire, asyncio.current_task())

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        self._timer.cancel()
        if self._expired and isinstance(raised, asyncio.CancelledError):
            raise DeadlineExceeded(f"{self._problem} within {self._seconds:g} s ({self._setting})") from None

    def _expire(self, task: Any) -> None:
        self._expired = task.cancel()


class Wire:
    """The messages of one RPC."""

    def __init__(self, context: Any, request_class: Any, stall_seconds: float) -> None:
        self.context, self._request_class, self._stall_seconds = context, request_class, stall_seconds

    def parse(self, data: bytes) -> Any:
        try:
            return self._request_class.FromString(data)
        except DecodeError:
            raise InvalidArgument(f"a message is not a valid {self._request_class.DESCRIPTOR.name}") from None

    async def read(self, due: str) -> bytes:
        with TimeLimit(self._stall_seconds, f"{due} did not come", "--stall-seconds"):
            data = await self.context.read()
        if not isinstance(data, bytes):
            raise InvalidArgument(f"the stream ended before {due}")
        return data

    async def chunk(self) -> memoryview:
        data = await self.read("the rest of the payload")
        return frames.unwrap(data) or memoryview(self.parse(data).payload.chunk)

    async def send(self, response: Any, packer: Packer | None = None, lazy: bool = False) -> None:
        """Send a response and its payload. A `lazy` payload takes work to make, which a worker thread does."""
        if packer and packer.size:
            response.payload.size = packer.size
        await self._write(response.SerializeToString())
        chunks = packer.chunks() if packer else iter(())
        while (chunk := await asyncio.to_thread(next, chunks, None) if lazy else next(chunks, None)) is not None:
            await self._write(chunk)

    async def _write(self, message: bytes) -> None:
        with TimeLimit(self._stall_seconds, "the caller took no message", "--stall-seconds"):
            try:
                await self.context.write(message)
            except grpc.aio.InternalError:  # how a write fails when it is the first to find the connection gone
                raise Cancelled("the caller has left") from None


class Exchange:
    """What a handler works with: the engine, the call's ticket, its request's payload and its response's packer."""

    __slots__ = ("buffer", "engine", "packer", "size", "ticket", "wire")

    def __init__(self, engine: Engine, ticket: Ticket, wire: Wire, size: int, streams: bool) -> None:
        self.engine, self.ticket, self.wire = engine, ticket, wire
        self.size = size
        self.buffer: Buffer = None
        self.packer = Packer(CHUNK_BYTES if streams else np.inf)
        ticket.reserve_request(size)

    def model(self, reference: ModelRef) -> Model:
        return self.engine.registry.get(reference.name, reference.version).model

    async def receive(self, request: Any) -> None:
        """Gather a request's payload, if it has one, into `buffer`."""
        if size := request.payload.size:
            self.ticket.reserve_request(size)
            self.size += size
            assembly = Assembly(size)
            while assembly.missing:
                assembly.add(await self.wire.chunk())
            self.buffer = assembly.buffer

    async def offload(self, work: Callable[[], T], size: int | None = None) -> T:
        """Do work that grows with `size`, the request's by default: here if it is light, else on a worker thread."""
        return await self.ticket.offload(work, self.size if size is None else size)


class PayloadReader:
    """A payload read from start to end, without holding all of it."""

    def __init__(self, wire: Wire, size: int) -> None:
        self._wire, self._unread = wire, size
        self._position = 0
        self._pending = memoryview(b"")

    async def read(self, offset: int, length: int) -> NDArray[np.uint8]:
        """The bytes of a range that lies within the payload."""
        if length and offset < self._position:
            raise InvalidArgument("the payload ranges of two tensors overlap", "payload")
        assembly = Assembly(length)
        while assembly.missing:
            if not self._pending:
                self._pending = await self._wire.chunk()
                if not 0 < len(self._pending) <= self._unread:
                    raise InvalidArgument(
                        f"a chunk has {len(self._pending)} bytes, where 1 to {self._unread} are due", "payload"
                    )
                self._unread -= len(self._pending)
            skipping = self._position < offset
            piece = self._pending[: offset - self._position if skipping else assembly.missing]
            if not skipping:
                assembly.add(piece)
            self._pending, self._position = self._pending[len(piece) :], self._position + len(piece)
        return assembly.buffer
