"""The standard health service: whether to send this server calls, and whether to restart it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from grpc_health.v1 import health, health_pb2

from gausscore_server.engine.engine import Engine
from gausscore_server.engine.telemetry import Telemetry

LIVENESS = "liveness"
"""The service that says whether to restart the server. The unnamed one says whether to send it calls."""
_CHECK_SECONDS = 1.0
_HUNG_SECONDS = 120.0


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    """A server is alive from its first moment, however long it takes to load, until its device fails."""

    def __init__(self, services: list[str], draining: asyncio.Event, telemetry: Telemetry) -> None:
        super().__init__()
        self._services, self._draining = services, draining
        self.ready, self.alive = False, True
        telemetry.gauge("ready", "1 while the server takes calls.", lambda: self.ready)
        telemetry.gauge("alive", "0 once the compute thread or the device has failed.", lambda: self.alive)

    async def report(self, ready: bool) -> None:
        self.ready, statuses = ready, health_pb2.HealthCheckResponse
        for name, good in {"": ready, **dict.fromkeys(self._services, ready), LIVENESS: self.alive}.items():
            await self.set(name, statuses.SERVING if good else statuses.NOT_SERVING)

    async def until_failure(self, engine: Engine) -> None:
        """Wait until the engine fails, report that the server is neither alive nor ready, and return."""
        thread = ThreadPoolExecutor(1, "gausscore-health")  # not a worker, as loads may keep all of those busy
        try:
            while True:
                check = asyncio.wrap_future(thread.submit(engine.is_alive))
                await asyncio.wait([check], timeout=_HUNG_SECONDS)
                if not (check.done() and check.result()):
                    break
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            thread.shutdown(wait=False)
        self.alive = False
        await self.report(ready=False)

    async def Watch(self, request: Any, context: Any) -> None:
        """End each watch when the server drains. Otherwise an open one would use up the whole grace period."""
        watching = asyncio.create_task(super().Watch(request, context))
        watching.add_done_callback(lambda task: task.cancelled() or task.exception())  # it fails if its caller leaves
        try:
            await self._draining.wait()
            await asyncio.wait([watching], timeout=0.1)  # to send the last status
        finally:
            watching.cancel()
