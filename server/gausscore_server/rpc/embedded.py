"""A private server on a thread of the caller's own process."""

import asyncio
import concurrent.futures
import contextlib
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import uvloop

from gausscore import Client
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.rpc.server import Config, serving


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
    """
    ready: concurrent.futures.Future[str] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve(config: Config) -> None:
        try:
            async with serving(config, Telemetry()) as target:
                ready.set_result(target)
                await asyncio.wrap_future(stop)
        except BaseException as error:
            if ready.done():
                raise
            ready.set_exception(error)

    with tempfile.TemporaryDirectory(prefix="gausscore-") as private:
        config = Config(
            unix_socket=Path(private, "socket"),
            device=device,
            folder=Path(folder) if folder else None,
            files={name: Path(path) for name, path in (files or {}).items()},
            limits=Limits(**limits),
            grace_seconds=0.5,
        )
        thread = threading.Thread(target=lambda: uvloop.run(serve(config)), name="gausscore-server", daemon=True)
        thread.start()
        try:
            with Client(ready.result()) as client:
                yield client
        finally:
            stop.set_result(None)
            thread.join()
