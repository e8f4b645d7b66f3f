"""One call as its handler sees it: the request's payload coming in, and the response going out."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore.v1.codec import CHUNK_BYTES, Assembly, Buffer, Packer
from gausscore.v1.model_service_pb2 import ModelRef
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.scheduling.admission import INLINE_BYTES, Ticket
from gausscore_server.models.model import Model
from gausscore_server.rpc.footprint import check_footprint
from gausscore_server.rpc.pieces import listed_messages, serialise_in_pieces
from gausscore_server.rpc.wire import Wire

T = TypeVar("T")
Handler: TypeAlias = Callable[["Exchange", Any], Awaitable[Any]]
"""From a request to its response, whose tensors go through the exchange's packer."""

# Reading a message field by field in Python is about this many times slower than copying its bytes.
_MESSAGE_COST = 16
_LISTED_BYTES = 1024  # serialising a message of a list takes as long as copying this many bytes


class Exchange:
    """What a handler works with: the engine, the call's ticket, its request's payload and its response's packer."""

    __slots__ = ("_decoded_bytes", "_message_size", "buffer", "engine", "packer", "size", "ticket", "wire")

    def __init__(self, engine: Engine, ticket: Ticket, wire: Wire, size: int, capacity: float) -> None:
        """The request's message has `size` bytes, which are reserved. The response's can hold `capacity` of tensors."""
        self.engine, self.ticket, self.wire, self.packer = engine, ticket, wire, Packer(capacity)
        self.size = self._message_size = size
        self.buffer: Buffer = None
        self._decoded_bytes: int | None = None

    def model(self, reference: ModelRef) -> Model:
        return self.engine.registry.get(reference.name, reference.version).model

    async def receive(self, request: Any) -> None:
        """Gather a request's payload, if it has one, into `buffer`.

        Its memory is reserved as it arrives, so a caller that only announces a payload takes nothing from the others.
        """
        if size := request.payload.size:
            self.ticket.check_request(size)
            assembly = Assembly(size)
            while assembly.missing:
                chunk = await self.wire.chunk()
                self.ticket.reserve_request(len(chunk))
                assembly.add(chunk)
            self.size, self.buffer = self.size + size, assembly.buffer

    async def check_payload(self, request: Any) -> None:
        """Check where the tensors lie in a payload that has been received."""
        if self.buffer is not None:
            self._decoded_bytes = await self._measure(request)

    async def decode(self, request: Any, work: Callable[[], T]) -> T:
        """Do the work that turns a request's tensors into ids and float32 Gaussians, with their memory reserved."""
        if self.size <= INLINE_BYTES:
            return work()
        size = await self._measure(request) if self._decoded_bytes is None else self._decoded_bytes
        self.ticket.reserve_working(size)
        return await self.ticket.offload(work, self.size + size)

    def _measure(self, request: Any) -> Awaitable[int]:
        return self.ticket.offload(lambda: check_footprint(request), _MESSAGE_COST * self._message_size)

    def offload(self, work: Callable[[], T], size: int | None = None) -> Awaitable[T]:
        """`Ticket.offload`, where the size is by default that of the request."""
        return self.ticket.offload(work, self.size if size is None else size)

    def serialise(self, response: Any) -> Awaitable[bytes]:
        """The bytes of a response that may have long lists."""
        return self.ticket.offload(lambda: serialise_in_pieces(response), _LISTED_BYTES * listed_messages(response))

    async def send(self, response: Any, in_blocks: bool = False) -> None:
        """Send a response and its payload. One that is made `in_blocks` takes work, which a worker thread does."""
        if self.packer.size:
            response.payload.size = self.packer.size
        await self.wire.write(await self.serialise(response))
        chunks, size = self.packer.chunks(), 2 * CHUNK_BYTES * in_blocks
        while self.packer.size and (chunk := await self.ticket.offload(lambda: next(chunks, None), size)):
            await self.wire.write(chunk)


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
