"""Reporting the progress of a long call to its caller."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from gausscore_server.engine.scheduling.workers import until_done
from gausscore_server.rpc.exchange import Exchange

T = TypeVar("T")
_SECONDS = 0.2


async def with_progress(exchange: Exchange, work: Coroutine[Any, Any, T], describe: Callable[[], Any]) -> T:
    """Await work, and send `describe()` a few times a second and at its end, unless that gives None."""
    running = asyncio.create_task(work)
    try:
        while not running.done():
            await asyncio.wait([running], timeout=_SECONDS)
            if (message := describe()) is not None:
                await exchange.send(message)
        return running.result()
    finally:
        running.cancel()
        await until_done(running)
        del running  # an error's traceback leads back to this frame, and that cycle would keep the call's arrays
