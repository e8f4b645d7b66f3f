"""A private server on a thread of the caller's own process."""

import asyncio
import concurrent.futures
import contextlib
import os
import shutil
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import uvloop

from gausscore import Client
from gausscore._forks import gate, starting_asyncio
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.rpc.addresses import private_socket, unix_target
from gausscore_server.rpc.server import Config, serving

_POLLING = "GRPC_POLL_STRATEGY"


@contextlib.contextmanager
def embedded(
    folder: str | Path | None = None,
    *,
    files: Mapping[str, str | Path] | None = None,
    device: str = "auto",
    **limits: Any,
) -> Iterator[Client]:
    """A client of a private server, on a Unix socket that only this user can open.

    The server holds the models of `folder`, if given, and the model `files`, by name. `limits` are those
    of `gausscore serve`, such as `max_result_bytes`. `client.target` serves for an `AsyncClient` too.
    Child processes may use the client; only the process that started the server stops it.
    """
    ready: concurrent.futures.Future[str] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve(config: Config) -> None:
        try:
            async with _ready_for_forks(private), serving(config, Telemetry()) as target:
                ready.set_result(target)
                await asyncio.wrap_future(stop)
        except BaseException as error:
            if ready.done():
                raise
            ready.set_exception(error)

    host, private = os.getpid(), private_socket()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, private.parent)
        config = Config(
            unix_socket=private,
            device=device,
            folder=Path(folder) if folder else None,
            files={name: Path(path) for name, path in (files or {}).items()},
            limits=Limits(**limits),
            grace_seconds=0.5,
        )
        thread = threading.Thread(target=lambda: uvloop.run(serve(config)), name="gausscore-server", daemon=True)
        thread.start()
        cleanup.callback(lambda: thread.join(0 if sys.is_finalizing() else None))  # by then it may never end
        cleanup.callback(stop.set_result, None)
        try:
            with Client(ready.result()) as client:
                yield client
        finally:
            if os.getpid() != host:  # a forked child must leave its parent's server and socket alone
                cleanup.pop_all()


@contextlib.asynccontextmanager
async def _ready_for_forks(socket: Path) -> AsyncIterator[None]:
    """Start gRPC as a process that may fork needs it, and let forks pause this event loop."""
    with starting_asyncio():
        # With epoll, a child may share its parent's set and take a wake-up meant for the server. gRPC reads this once.
        chosen = _POLLING in os.environ
        os.environ.setdefault(_POLLING, "poll")
        starter = grpc.aio.insecure_channel(unix_target(socket))  # it never connects
        if not chosen:
            del os.environ[_POLLING]
    gate.loops.add(loop := asyncio.get_running_loop())
    try:
        async with starter:
            yield
    finally:
        gate.loops.discard(loop)
