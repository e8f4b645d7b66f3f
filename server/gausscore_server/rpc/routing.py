"""What every call goes through: authorise, admit, handle, turn an error into a status, measure and log."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor

from gausscore.errors import Cancelled, DeadlineExceeded, Error, Internal, ResourceExhausted, Unavailable
from gausscore.v1 import messages
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.telemetry import MethodMeters
from gausscore_server.rpc import tracing
from gausscore_server.rpc.access import Access
from gausscore_server.rpc.exchange import Exchange, Wire

log = logging.getLogger(__name__)

Handler: TypeAlias = Callable[[Exchange, Any], Awaitable[Any]]
"""From a request to its response, whose tensors go through the exchange's packer."""

REQUEST_ID = "x-request-id"
_LAZY = frozenset({"ReadModel"})
_OWN_PAYLOAD = frozenset({"PutModel", "ReadModel"})  # one streams its payload in itself, and one has none
_QUIET = (ResourceExhausted, Cancelled, DeadlineExceeded)  # under overload, a line for each would add to the load
_LEVELS: dict[type[Error], int] = {Internal: logging.ERROR, **dict.fromkeys(_QUIET, logging.DEBUG)}


class Router:
    """Calls are refused until it has an `engine`, and again once it has a `refusal`."""

    def __init__(self, access: Access, meters: Callable[[str], MethodMeters], stall_seconds: float) -> None:
        self.engine: Engine | None = None
        self.refusal = ""
        self.draining = asyncio.Event()
        self._access, self._meters, self._stall_seconds = access, meters, stall_seconds

    def service(self, service: ServiceDescriptor, handlers: Mapping[str, Handler], **whole: Any) -> Any:
        """A service for gRPC. `whole` has the methods that handle their own stream."""
        routes = {name: self._route(service.methods_by_name[name], handler) for name, handler in handlers.items()}
        routes |= {name: grpc.stream_stream_rpc_method_handler(behaviour) for name, behaviour in whole.items()}
        return grpc.method_handlers_generic_handler(service.full_name, routes)

    def open(self, method: MethodDescriptor, context: Any) -> tuple[Engine, Wire]:
        """The engine and the wire of an RPC that may go ahead."""
        if not self._access.is_open:
            self._access.authorise(method.name, _header(context, "authorization"))
        if self.engine is None or self.refusal:
            raise Unavailable(self.refusal or "the server is still starting")
        return self.engine, Wire(context, message_factory.GetMessageClass(method.input_type), self._stall_seconds)

    def _route(self, method: MethodDescriptor, handler: Handler) -> Any:
        streams_in, streams_out = messages.streaming(method)
        meters, name = self._meters(method.name), method.name

        async def answer(record: Record, data: Any, context: Any) -> bytes | None:
            engine, wire = self.open(method, context)
            record.ticket = engine.admission.admit(meters)
            data = await wire.read("the request") if streams_in else data
            exchange, request = Exchange(engine, record.ticket, wire, len(data), streams_out), wire.parse(data)
            if streams_in and name not in _OWN_PAYLOAD:
                await exchange.receive(request)
            response = await handler(exchange, request)
            if not streams_out:
                return response.SerializeToString()  # type: ignore[no-any-return]
            await wire.send(response, exchange.packer, name in _LAZY)
            return None

        async def behaviour(data: Any, context: Any) -> bytes | None:
            # gRPC keeps the frame that aborts in a reference cycle, so the call's arrays live in another.
            with Record(meters, context) as record:
                return await answer(record, data, context)
            await abort(context, record)
            return None

        return getattr(grpc, f"{messages.cardinality(method)}_rpc_method_handler")(behaviour)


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
            status, level = "OK", logging.INFO if meters.name in messages.CHANGING else logging.DEBUG
            meters.ok.inc()
        else:
            self.request_id = _request_id(self._context)
            self.error = self._explain(raised)
            status, level = self.error.status, _LEVELS.get(type(self.error), logging.INFO)
            meters.calls.labels(meters.name, status).inc()
        if tracing.record or log.isEnabledFor(level):
            # Messages quote the caller's values, so the log has the status and the field alone.
            facts = {"method": meters.name, "status": status, "seconds": round(seconds, 6)}
            facts["request_id"] = self.request_id or _request_id(self._context)
            if self.error and self.error.field:
                facts["field"] = self.error.field
            if tracing.record:
                facts["trace_id"] = tracing.record(facts, dict(self._context.invocation_metadata() or ()))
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
        trailers = ((messages.FAILURE_TRAILER, failure.SerializeToString()), (REQUEST_ID, record.request_id))
        try:
            await context.abort(grpc.StatusCode[failure.status], failure.message, trailers)
        except grpc.aio.InternalError:  # the caller left before it took the status, which gRPC would log as an error
            raise asyncio.CancelledError from None


def _request_id(context: Any) -> str:
    """The caller's own, if it is plain enough for a log, or else a new one."""
    given = _header(context, REQUEST_ID)
    return given if given and re.fullmatch(r"[\w.:-]{1,64}", given) else uuid.uuid4().hex[:16]


def _header(context: Any, name: str) -> str | None:
    return next((value for key, value in context.invocation_metadata() or () if key == name), None)
