"""The HTTP server. A call goes through the same access rules, admission, handler and metrics as one over gRPC."""

import logging
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.log import server_logger

from gausscore.errors import Error, InvalidArgument, NotFound, PermissionDenied, quote
from gausscore.v1 import messages
from gausscore.v1.methods import METHODS, Method
from gausscore.v1.targets import is_local, is_loopback
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.engine.telemetry import MethodMeters, Telemetry
from gausscore_server.rpc.access import Access
from gausscore_server.rpc.addresses import listening_socket, tcp_target
from gausscore_server.rpc.exchange import Exchange
from gausscore_server.rpc.health import Health
from gausscore_server.rpc.http.requests import read_request
from gausscore_server.rpc.http.responses import write_json
from gausscore_server.rpc.methods import HANDLERS
from gausscore_server.rpc.routing import REQUEST_ID, Record, Router
from gausscore_server.rpc.wire import TimeLimit

log = logging.getLogger(__name__)

MOST_BYTES = 4 << 20
"""The limit on a request's body and on a result's values. It is that of one gRPC message, as HTTP has no payloads."""
_TOO_LARGE = f"is over the limit of {MOST_BYTES:,} bytes for HTTP; split the call, or use gRPC"
_FRAME_BYTES = 1024  # a result's version and shapes do not count
_JSON_GROWTH = 32  # the bytes of Python objects for each byte of JSON or of a tensor, and so the work to convert it
_HEADERS = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_CODES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "FAILED_PRECONDITION": 409,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
PATHS = {
    f"/v1/{re.sub('(?<=.)(?=[A-Z])', '_', name).lower()}": method
    for name, method in METHODS.items()
    if name in HANDLERS and not (method.needs_admin or method.reads_in_blocks or method.writes_in_blocks)
}
"""The methods on offer, such as TopK at /v1/top_k: those that only read, and that fit in one message."""


class _Context:
    """An HTTP request, with the methods of gRPC's context that the router and the handlers use."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request

    def invocation_metadata(self) -> list[tuple[str, str]]:
        return [(name.lower(), value) for name, value in self._request.headers.items()]

    def done(self) -> bool:
        return self._request.transport is None or self._request.transport.is_closing()

    def time_remaining(self) -> None:
        """HTTP has no deadlines. A call is cancelled when its caller disconnects."""

    async def write(self, _: bytes) -> None:
        """Messages before the response only report progress, for which HTTP has no place."""


class HttpFront:
    def __init__(self, router: Router, health: Health, telemetry: Telemetry, access: Access, host: str) -> None:
        self._router, self._access, self._host = router, access, host
        self._routes: dict[str, Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]] = {
            **{path: partial(self._call, method, telemetry.method(method.name)) for path, method in PATHS.items()},
            "/health": partial(_health, lambda: health.ready),
            "/health/liveness": partial(_health, lambda: health.alive),
        }

    async def start(self, port: int, stall_seconds: float, grace_seconds: float) -> Callable[[], Awaitable[None]]:
        """Begin to listen. Returns what stops that, and lets the calls in progress finish."""
        server_logger.setLevel(logging.CRITICAL)  # it would log a malformed request with the caller's own bytes
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, keepalive_timeout=stall_seconds)
        runner = web.ServerRunner(server, shutdown_timeout=grace_seconds)
        await runner.setup()
        listener, tls = listening_socket(self._host, port, "--http-port"), self._access.tls_files()
        await web.SockSite(runner, listener, ssl_context=tls.context() if tls else None).start()
        log.info("listening for HTTP", extra={"http_address": tcp_target(self._host, listener.getsockname()[1])})
        return runner.cleanup

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._needs_loopback_name(request) and not is_local(f"dns:///{request.headers.get('Host', '')}".lower()):
            return _failure(PermissionDenied("this server answers only to a Host of localhost or a loopback address"))
        if request.path not in self._routes:
            return _failure(NotFound(f"there is no path {quote(request.path)}; try {', '.join(self._routes)}"))
        return await self._routes[request.path](request)

    def _needs_loopback_name(self, request: web.BaseRequest) -> bool:
        """A web page can point its own domain at 127.0.0.1, but the browser then sends that domain as the Host."""
        arrived_at = request.get_extra_info("sockname", ("",))[0].removeprefix("::ffff:")
        return is_loopback(self._host) or (self._access.anonymous and is_loopback(arrived_at))

    async def _call(self, method: Method, meters: MethodMeters, request: web.BaseRequest) -> web.StreamResponse:
        has_fields = bool(method.request_class.DESCRIPTOR.fields)
        if request.method != "POST" and (has_fields or request.method != "GET"):
            return _failure(InvalidArgument(f"{request.path} takes a POST with a JSON body"), 405, {"Allow": "POST"})
        # A browser sends JSON to another site only with that site's consent, which this server never gives.
        if request.method == "POST" and request.content_type != "application/json":
            return _failure(InvalidArgument("the request needs the header Content-Type: application/json"), 415)
        context, response = _Context(request), web.Response(headers=_HEADERS)
        with Record(meters, context) as record:
            engine, wire = self._router.open(method, context)
            record.ticket = engine.admission.admit(meters)
            body = await _read_body(record.ticket, request)
            response.body = await _answer(Exchange(engine, record.ticket, wire, len(body), MOST_BYTES), method, body)
            with TimeLimit(engine.limits.stall_seconds, "the caller took no response", "--stall-seconds"):
                await response.prepare(request)
                await response.write_eof()
            return response
        assert record.error is not None
        if response.prepared:  # it is too late for an error, and the unsent bytes must not outlive their reservation
            if request.transport:
                request.transport.abort()
            return response
        return _failure(record.error, headers={REQUEST_ID: record.request_id})


async def _read_body(ticket: Ticket, request: web.BaseRequest) -> bytearray:
    too_large, body = f"the body {_TOO_LARGE}", bytearray()
    if (request.content_length or 0) > MOST_BYTES:
        raise InvalidArgument(too_large)
    if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # or curl waits a second before a large body
        request.writer.output_size = 0
    with TimeLimit(ticket.limits.stall_seconds, "the body did not come", "--stall-seconds"):
        try:
            async for chunk in request.content.iter_any():
                if len(body) + len(chunk) > MOST_BYTES:
                    raise InvalidArgument(too_large)
                ticket.check_request_size(len(body) + len(chunk))
                ticket.reserve_working(len(chunk))
                body += chunk
        except web.RequestPayloadError:
            raise InvalidArgument("the body is not encoded as its headers say") from None
    return body


async def _answer(exchange: Exchange, method: Method, body: bytearray) -> bytes:
    ticket = exchange.ticket
    ticket.reserve_working(_JSON_GROWTH * len(body))
    request = await ticket.offload(lambda: read_request(method, body), 8 * len(body))
    response = await HANDLERS[method.name](exchange, request)
    size = len(await exchange.serialise(response))
    if exchange.packer.size or size > MOST_BYTES + _FRAME_BYTES:
        raise InvalidArgument(f"the result {_TOO_LARGE}")
    ticket.reserve_working(_JSON_GROWTH * size)
    return await ticket.offload(lambda: write_json(response), 8 * size)


async def _health(is_good: Callable[[], bool], _: web.BaseRequest) -> web.Response:
    status = "SERVING" if is_good() else "NOT_SERVING"
    return web.Response(text=f'{{"status":"{status}"}}\n', status=200 if is_good() else 503, headers=_HEADERS)


def _failure(error: Error, code: int | None = None, headers: dict[str, Any] | None = None) -> web.Response:
    headers = _HEADERS | (headers or {}) | ({"WWW-Authenticate": "Bearer"} if error.status == "UNAUTHENTICATED" else {})
    body = write_json(messages.write_failure(error))
    return web.Response(body=body, status=code or _CODES.get(error.status, 500), headers=headers)
