"""Running a server: it binds its ports, opens its device, loads its models, serves, and finally drains."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gausscore.v1.methods import METHODS
from gausscore.v1.targets import server_id
from gausscore_server import start_failures
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.devices import open_backend
from gausscore_server.kernels.interface import Backend
from gausscore_server.rpc.access import Access
from gausscore_server.rpc.addresses import free_address, tcp_target, unix_target
from gausscore_server.rpc.health import Health
from gausscore_server.rpc.methods import HANDLERS
from gausscore_server.rpc.routing import Router
from gausscore_server.rpc.stream import Streams
from gausscore_server.rpc.tls import TlsFiles

log = logging.getLogger(__name__)

_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = 50051
    unix_socket: Path | None = None
    """If set, the server listens here instead of on the host and port."""
    health_port: int = -1
    """A second port for probes, with the health service alone and never with TLS. -1 means none."""
    http_port: int = -1
    """A port for calls in JSON over HTTP. -1 means none."""
    device: str = "auto"
    open_backend: Callable[[str], Backend] = open_backend
    folder: Path | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    """Model files to serve by name, which are neither watched nor changed."""
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    grace_seconds: float = 25.0
    max_connection_seconds: float = 0.0
    """After this long a client is asked to reconnect, and so finds new replicas. 0 means never."""

    def __post_init__(self) -> None:
        self.access.check_host(self.host)


@contextlib.asynccontextmanager
async def serving(config: Config, telemetry: Telemetry) -> AsyncIterator[str]:
    """Serve within the block, which starts once the server is ready and gets its target."""
    options = dict(_OPTIONS)
    if config.max_connection_seconds:
        options["grpc.max_connection_age_ms"] = int(config.max_connection_seconds * 1000)
    server = grpc.aio.server(options=list(options.items()))
    router = Router(config.access, telemetry.method, config.limits.stall_seconds)
    names = _add_services(server, router, telemetry)
    status = Health(names, router.draining, telemetry)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    await status.report(ready=False)

    async def watch(engine: Engine) -> None:
        await status.until_failure(engine)
        router.refusal = "the server's device has failed"
        log.error("the compute thread or the device has failed; the server needs a restart")

    async with contextlib.AsyncExitStack() as stack:

        async def start(listener: Any) -> None:
            health_pb2_grpc.add_HealthServicer_to_server(status, listener)
            await listener.start()
            stack.push_async_callback(listener.stop, None)

        if config.unix_socket:
            server.add_insecure_port(target := unix_target(config.unix_socket))
        else:
            target = _bind(server, config.host, config.port, "--port", config.access.tls_files())
        router.server_id = server_id(target)
        await start(server)
        addresses = {"address": target}
        if config.health_port >= 0:
            probes = grpc.aio.server(options=list(_OPTIONS.items()))
            addresses["health_address"] = _bind(probes, config.host, config.health_port, "--health-port", None)
            await start(probes)
        log.debug("listening", extra=addresses)
        stops: list[Callable[[], Awaitable[None]]] = [lambda: server.stop(config.grace_seconds)]
        if config.http_port >= 0:
            from gausscore_server.rpc.http.front import HttpFront  # only now, as aiohttp is slow to import

            front = HttpFront(router, status, telemetry, config.access, config.host)
            stops.append(await front.start(config.http_port, config.limits.stall_seconds, config.grace_seconds))

        with start_failures.explained():
            backend = await asyncio.to_thread(config.open_backend, config.device)
            engine = Engine(backend, config.limits, config.folder, telemetry)
            log.info("opened the device", extra={"device": engine.backend.name})
            await stack.enter_async_context(engine.running())
        for name, path in config.files.items():
            await engine.store.load(name, path)
        router.engine = engine
        await status.report(ready=True)
        watching = asyncio.create_task(watch(engine))
        try:
            yield target
        finally:
            log.info("stopping", extra={"calls": engine.admission.calls})
            watching.cancel()
            await status.report(ready=False)
            router.draining.set()
            await asyncio.gather(*(stop() for stop in stops))


def _add_services(server: Any, router: Router, telemetry: Telemetry) -> list[str]:
    """Add gausscore's services to a server, and return their names."""
    streams = Streams(router, {name: telemetry.method(name) for name in METHODS})
    routes = {name: router.route(METHODS[name], handler) for name, handler in HANDLERS.items()}
    routes["Stream"] = grpc.stream_stream_rpc_method_handler(streams.serve)
    services: dict[str, dict[str, Any]] = {}
    for name, method in METHODS.items():
        services.setdefault(method.service, {})[name] = routes[name]
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in services.items()])
    return list(services)


def _bind(server: Any, host: str, port: int, setting: str, tls: TlsFiles | None) -> str:
    target = free_address(host, port, setting)
    port = server.add_secure_port(target, tls.credentials()) if tls else server.add_insecure_port(target)
    return tcp_target(host, port)
