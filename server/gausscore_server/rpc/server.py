"""A server's life: bind, get ready, serve, drain."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from gausscore.errors import Unavailable
from gausscore_server.engine.engine import Engine
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.devices import open_backend
from gausscore_server.rpc.access import Access
from gausscore_server.rpc.routing import Router
from gausscore_server.rpc.services import add_services

log = logging.getLogger(__name__)

LIVENESS = "liveness"
"""The health service that says whether to restart the server. The unnamed one says whether to send it calls."""
_HEALTH_SECONDS = 1.0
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
    """Served in place of the host and port."""
    device: str = "auto"
    folder: Path | None = None
    files: Mapping[str, Path] = field(default_factory=dict)
    """Model files to serve by name, which are neither watched nor changed."""
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    grace_seconds: float = 25.0
    max_connection_seconds: float = 0.0
    """After this long a client is asked to reconnect, and so finds new replicas; never, at 0."""


@contextlib.asynccontextmanager
async def serving(config: Config, telemetry: Telemetry) -> AsyncIterator[str]:
    """Serve within the block, which starts once the server is ready and gets its target."""
    options = dict(_OPTIONS)
    if config.max_connection_seconds:
        options["grpc.max_connection_age_ms"] = int(config.max_connection_seconds * 1000)
    server, status = grpc.aio.server(options=list(options.items())), health.aio.HealthServicer()
    router = Router(config.access, telemetry.method, config.limits.stall_seconds)
    names = add_services(server, router, telemetry)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def report(ready: bool, alive: bool = True) -> None:
        for name, good in {"": ready, **dict.fromkeys(names, ready), LIVENESS: alive}.items():
            await status.set(
                name, health_pb2.HealthCheckResponse.SERVING if good else health_pb2.HealthCheckResponse.NOT_SERVING
            )

    async def watch(engine: Engine) -> None:
        while await asyncio.to_thread(engine.is_alive):
            await asyncio.sleep(_HEALTH_SECONDS)
        log.error("the compute thread or the device has failed; the server needs a restart")
        router.refusal = "the server's device has failed"
        await report(ready=False, alive=False)

    await report(ready=False)
    target = _bind(server, config)
    await server.start()
    try:
        engine = Engine(await asyncio.to_thread(open_backend, config.device), config.limits, config.folder, telemetry)
        async with engine.running():
            log.info("the kernels are checked", extra={"device": engine.backend.name})
            for name, path in config.files.items():
                await engine.store.load(name, path, "memory")
            router.engine = engine
            await report(ready=True)
            watching = asyncio.create_task(watch(engine))
            try:
                yield target
            finally:
                log.info("stopping", extra={"calls": engine.admission.calls})
                watching.cancel()
                await report(ready=False)
                router.draining.set()
                await server.stop(config.grace_seconds)
    finally:
        await server.stop(None)


def _bind(server: Any, config: Config) -> str:
    if config.unix_socket:
        server.add_insecure_port(target := f"unix:{config.unix_socket}")
        return target
    host = config.host.strip("[]")
    config.access.check_host(host)
    prefix = f"[{host}]" if ":" in host else host
    try:  # gRPC would fail too, but without saying why
        family, *_, address = socket.getaddrinfo(host, config.port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, OverflowError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise Unavailable(f"cannot listen on {prefix}:{config.port}: {reason}") from None
    if config.access.certificate:
        return f"{prefix}:{server.add_secure_port(f'{prefix}:{config.port}', config.access.credentials())}"
    return f"{prefix}:{server.add_insecure_port(f'{prefix}:{config.port}')}"
