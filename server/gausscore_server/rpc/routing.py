"""What every call goes through: authorise, admit, handle, turn an error into a status, measure and log."""

import asyncio
import logging
import math
import re
import time
import uuid
from collections.abc import Callable
from typing import Any

import grpc

from gausscore.errors import Cancelled, DeadlineExceeded, Error, Internal, ResourceExhausted, Unavailable
from gausscore.v1 import messages
from gausscore.v1.codec import CHUNK_BYTES
from gausscore.v1.methods import METHODS, Method
from gausscore.v1.targets import SERVER_HEADER
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.telemetry import MethodMeters
from gausscore_server.rpc.access import Access
from gausscore_server.rpc.exchange import Exchange, Handler
from gausscore_server.rpc.wire import Wire

log = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
_QUIET = (ResourceExhausted, Cancelled, DeadlineExceeded)  # under overload, a line for each would add to the load
_LEVELS: dict[type[Error], int] = {Internal: logging.ERROR, **dict.fromkeys(_QUIET, logging.DEBUG)}


class Declined(Unavailable):
    """A call that this server has not begun, so that even a write can be sent again."""

    def __init__(self, message: str, server_id: str) -> None:
        super().__init__(message)
        self.server_id = server_id


class Router:
    """Calls are refused until it has an `engine`, and again once it has a `refusal`."""

    def __init__(self, access: Access, meters: Callable[[str], MethodMeters], stall_seconds: float) -> None:
        self.engine: Engine | None = None
        self.refusal = ""
        self.server_id = uuid.uuid4().hex[:16]
        self.draining = asyncio.Event()
        self._access, self._meters, self._stall_seconds = access, meters, stall_seconds

    def open(self, method: Method, context: Any) -> tuple[Engine, Wire]:
        """The engine and the wire of an RPC that may go ahead."""
        if not self._access.is_open:
            self._access.authorise(method, _header(context, "authorization"))
        if self.engine is None or self.refusal:
            raise Declined(self.refusal or "the server is still starting", self.server_id)
        if _header(context, SERVER_HEADER) not in (None, self.server_id):
            raise Declined("the call is for another replica", self.server_id)
        if method.needs_admin:
            context.set_trailing_metadata(((SERVER_HEADER, self.server_id),))
        return self.engine, Wire(context, method.request_class, self._stall_seconds)

    def route(self, method: Method, handler: Handler) -> Any:
        """A method's handler as gRPC takes it."""
        meters, streams_in, streams_out = self._meters(method.name), method.streams_in, method.streams_out
        gathers = streams_in and not method.reads_in_blocks and hasattr(method.request_class(), "payload")
        capacity = CHUNK_BYTES if streams_out else math.inf

        async def answer(record: Record, data: Any, context: Any) -> bytes | None:
            engine, wire = self.open(method, context)
            record.ticket = engine.admission.admit(meters)
            data = await wire.read_request() if streams_in else data
            record.ticket.reserve_request(len(data))
            exchange, request = Exchange(engine, record.ticket, wire, len(data), capacity), wire.parse(data)
            if gathers:
                await exchange.receive(request)
                await exchange.check_payload(request)
            response = await handler(exchange, request)
            if not streams_out:
                return response.SerializeToString()  # type: ignore[no-any-return]
            await exchange.send(response, method.writes_in_blocks)
            return None

        async def behaviour(data: Any, context: Any) -> bytes | None:
            # gRPC keeps the frame that aborts in a reference cycle, so the call's arrays live in another.
            with Record(meters, context) as record:
                return await answer(record, data, context)
            await abort(context, record)
            return None

        return getattr(grpc, f"{method.cardinality}_rpc_method_handler")(behaviour)


class Record:
    """One call, from its arrival to its end. It releases the call's ticket, and keeps its exception as `error`."""

    __slots__ = ("_context", "_meters", "_start", "error", "request_id", "ticket")

    def __init__(self, meters: MethodMeters, context: Any) -> None:
        self._meters, self._context, self._start = meters, context, time.perf_counter()
        self.ticket: Ticket | None = None
        self.error: Error | None = None
        self.request_id = ""

    def __enter__(self) -> "Record":
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> bool:
        if self.ticket:
            self.ticket.release()
        seconds, meters = time.perf_counter() - self._start, self._meters
        meters.total.observe(seconds)
        if raised is None:
            status, level = "OK", logging.INFO if METHODS[meters.name].needs_admin else logging.DEBUG
            meters.ok.inc()
        else:
            self.request_id = _request_id(self._context)
            self.error = self._explain(raised)
            status, level = self.error.status, _LEVELS.get(type(self.error), logging.INFO)
            meters.calls.labels(meters.name, status).inc()
        if meters.trace or log.isEnabledFor(level):
            # Messages quote the caller's values, so the log has the status and the field alone.
            facts = {"method": meters.name, "status": status, "seconds": round(seconds, 6)}
            facts["request_id"] = self.request_id or _request_id(self._context)
            if self.error and self.error.field:
                facts["field"] = self.error.field
            if meters.trace:
                facts["trace_id"] = meters.trace(facts, dict(self._context.invocation_metadata() or ()))
            log.log(level, "call ended", extra=facts, exc_info=raised if level == logging.ERROR else None)
        if raised is not None:  # its frames hold the call's model and arrays, often in a cycle with itself
            raised.__traceback__ = raised.__context__ = None
        return isinstance(raised, Exception)

    def _explain(self, raised: BaseException) -> Error:
        if isinstance(raised, Error):
            return raised
        if isinstance(raised, MemoryError):
            return ResourceExhausted("the server ran out of memory for this call")
        if not isinstance(raised, Exception) or self._context.done():
            remaining = self._context.time_remaining()
            return DeadlineExceeded("expired") if remaining is not None and remaining < 0.01 else Cancelled("cancelled")
        return Internal(f"the server failed with {type(raised).__name__}; its log has request {self.request_id}")


async def abort(context: Any, record: Record) -> None:
    """End an RPC with the status of its record's error."""
    if record.error and not context.done():
        failure = messages.write_failure(record.error)
        trailers = [(messages.FAILURE_TRAILER, failure.SerializeToString()), (REQUEST_ID, record.request_id)]
        if isinstance(record.error, Declined):
            trailers.append((SERVER_HEADER, record.error.server_id))
        try:
            await context.abort(grpc.StatusCode[failure.status], failure.message, tuple(trailers))
        except grpc.aio.InternalError:  # the caller left before it took the status, which gRPC would log as an error
            raise asyncio.CancelledError from None


def _request_id(context: Any) -> str:
    """The caller's own, if it is plain enough for a log, or else a new one."""
    given = _header(context, REQUEST_ID)
    return given if given and re.fullmatch(r"[\w.:-]{1,64}", given) else uuid.uuid4().hex[:16]


def _header(context: Any, name: str) -> str | None:
    for key, value in context.invocation_metadata() or ():
        if key == name:
            return value  # type: ignore[no-any-return]
    return None
