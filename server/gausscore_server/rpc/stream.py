"""The Stream method: many calls on one RPC, each admitted, measured and failed on its own."""

import asyncio
from typing import Any

from gausscore.errors import Error, InvalidArgument, Unavailable
from gausscore.v1 import messages
from gausscore.v1 import query_service_pb2 as pb
from gausscore.v1.codec import CHUNK_BYTES
from gausscore.v1.methods import METHODS
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.telemetry import MethodMeters
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.methods import HANDLERS
from gausscore_server.rpc.routing import Record, Router, abort
from gausscore_server.rpc.wire import TimeLimit, Wire

_CARRIED = {method.stream_field: name for name, method in METHODS.items() if method.stream_field}
_STOPPING = "the server is stopping"
_SMALL_BYTES = 8192  # a response up to this size may share a message with others
_MOST_MORE = 128  # the most responses that share one message with the first
_IN_FLIGHT = 256  # calls of one stream; past that it is not read, and gRPC's flow control holds the caller back


class Streams:
    def __init__(self, router: Router, meters: dict[str, MethodMeters]) -> None:
        self._router, self._meters = router, meters

    async def serve(self, _: Any, context: Any) -> None:
        with Record(self._meters["Stream"], context) as record:
            engine, wire = self._router.open(METHODS["Stream"], context)
            return await _Session(engine, wire, self._meters, self._router.draining).run()
        await abort(context, record)


class _Session:
    def __init__(self, engine: Engine, wire: Wire, meters: dict[str, MethodMeters], draining: asyncio.Event) -> None:
        self._engine, self._wire, self._meters, self._draining = engine, wire, meters, draining
        self._calls: set[asyncio.Task[None]] = set()
        self._places = asyncio.Semaphore(_IN_FLIGHT)
        self._writing = asyncio.Lock()
        self._takes_more = False  # until the caller has used `more` itself
        self._outgoing: pb.StreamResponse | None = None  # the message that small responses can still join
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Serve until the caller has sent everything or the server is stopping, and finish the calls that began."""
        reading: asyncio.Future[None] = asyncio.create_task(self._read())
        stopping: asyncio.Future[Any] = asyncio.create_task(self._draining.wait())
        try:
            await asyncio.wait([reading, stopping, self._broken], return_when=asyncio.FIRST_COMPLETED)
            while not self._broken.done() and self._calls:
                await asyncio.wait([*self._calls, self._broken], return_when=asyncio.FIRST_COMPLETED)
            for ending in (self._broken, reading):
                if ending.done():
                    return ending.result()
            raise Unavailable(_STOPPING)
        finally:
            for task in (reading, stopping, self._broken, *self._calls):
                task.cancel()

    async def _read(self) -> None:
        while await self._places.acquire() and isinstance(data := await self._wire.context.read(), bytes):
            if self._draining.is_set():
                raise Unavailable(_STOPPING)
            message = self._wire.parse(data)
            self._takes_more |= bool(message.more)
            await self._begin(message, None if message.more else len(data))
            for request in message.more:
                if request.more or request.payload.size:
                    raise InvalidArgument("a call in `more` can have neither a payload nor `more`", "more")
                await self._places.acquire()
                await self._begin(request, None)

    async def _begin(self, request: pb.StreamRequest, size: int | None) -> None:
        """Start a call. `size` is that of its message, if it has one to itself."""
        field = request.WhichOneof("call")
        if field is None:
            raise InvalidArgument("a message on the stream names no call")
        size = size or getattr(request, field).ByteSize()  # so that none is refused for the bytes of another
        received = asyncio.get_running_loop().create_future() if request.payload.size else None
        call = asyncio.create_task(self._answer(request, field, size, received))
        self._calls.add(call)
        call.add_done_callback(self._end)
        if received:
            await received  # the next messages are this call's chunks

    def _end(self, call: asyncio.Task[None]) -> None:
        self._calls.discard(call)
        self._places.release()
        if not call.cancelled() and (error := call.exception()) and not self._broken.done():
            self._broken.set_exception(error)

    async def _answer(
        self, request: pb.StreamRequest, field: str, size: int, received: asyncio.Future[None] | None
    ) -> None:
        """Answer one call. An error in the middle of a payload, in either direction, ends the whole stream."""
        name, wire, between_payloads = _CARRIED[field], self._wire, received is None
        with Record(self._meters[name], wire.context) as record:
            record.ticket = self._engine.admission.admit(self._meters[name])
            record.ticket.reserve_request(size)
            exchange = Exchange(self._engine, record.ticket, wire, size, CHUNK_BYTES)
            if received:
                await exchange.receive(request)
                received.set_result(None)
                between_payloads = True
                await exchange.check_payload(request)
            with TimeLimit(request.timeout_seconds, "the call was not answered", "its timeout"):
                response = await HANDLERS[name](exchange, getattr(request, field))
            between_payloads = False
            return await self._send(pb.StreamResponse(id=request.id, **{field: response}), exchange)
        error: Error = record.error  # type: ignore[assignment]
        if not between_payloads:
            raise error
        await self._send(pb.StreamResponse(id=request.id, failure=messages.write_failure(error)))

    async def _send(self, response: pb.StreamResponse, exchange: Exchange | None = None) -> None:
        """Send a response, in one message with other small ones that are ready, if the caller takes that."""
        is_full = self._outgoing is not None and len(self._outgoing.more) >= _MOST_MORE
        if exchange and exchange.packer.size:
            async with self._writing:
                await exchange.send(response)
        elif not self._takes_more or is_full or response.ByteSize() > _SMALL_BYTES:
            async with self._writing:
                await self._wire.write(response.SerializeToString())
        elif self._outgoing is not None:
            self._outgoing.more.append(response)
        else:
            self._outgoing = response
            await asyncio.sleep(0)  # the rest of its batch is next on the event loop
            async with self._writing:
                self._outgoing = None
                await self._wire.write(response.SerializeToString())
