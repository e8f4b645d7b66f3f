"""The worker threads, for work on the host that would hold up the event loop or the compute thread."""

import asyncio
import contextlib
import enum
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gausscore_server.ops.steps import Steps, advance

T = TypeVar("T")


class Lane(enum.Enum):
    """Each lane has threads of its own, so short work never waits behind long work."""

    SHORT = "short"
    """A call's work of a few milliseconds."""
    LONG = "long"
    """A call's longer work."""
    STORE = "store"
    """Loading, changing and indexing models."""


# Every busy thread competes with the event loop for the GIL, so there are few.
_THREADS = {Lane.SHORT: 2, Lane.LONG: 2, Lane.STORE: 4}
_TURN_SECONDS = 0.02


class Workers:
    """Awaiting work ends only once that work has stopped, even if the task is cancelled.

    So whatever the task holds, such as a lock or reserved memory, stays held for as long as the work uses it.
    """

    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(count, f"gausscore-{lane.value}") for lane, count in _THREADS.items()}

    async def run(self, work: Callable[[], T], lane: Lane) -> T:
        """Call a function. Cancelling drops it if it has not begun, and otherwise waits for its end."""
        loop, job = asyncio.get_running_loop(), self._pools[lane].submit(work)
        ended = asyncio.Event()  # `wrap_future` under `shield` would take two more turns of the event loop
        job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
            if job.cancelled():  # the pool has stopped
                raise asyncio.CancelledError
            return job.result()
        except asyncio.CancelledError:
            job.cancel()
            await until_done(asyncio.wrap_future(job))
            raise
        finally:
            del job  # an error's traceback leads back to this frame, and that cycle would keep the call's arrays

    async def run_steps(self, steps: Steps[T], lane: Lane) -> T:
        """Run a generator to its end, in turns with the lane's other work. Cancelling stops it after its turn."""
        with contextlib.closing(steps):
            while not (result := await self.run(lambda: advance(steps, _TURN_SECONDS), lane)):
                pass
        return result[0]

    def stop(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


async def until_done(future: "asyncio.Future[T]") -> None:
    """Wait for a future to end, however often this task is cancelled meanwhile, and ignore its outcome."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    if not future.cancelled():
        future.exception()
