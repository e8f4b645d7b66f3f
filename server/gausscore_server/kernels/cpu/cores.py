"""The cores that this process may use, and one call shared among them.

These are plain threads around kernels that release the GIL. Numba's own pools would spin between calls,
on cores that the event loop needs, and either abort on concurrent use or do not survive a fork.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from queue import SimpleQueue

import joblib

from gausscore_server.kernels.scan import FULL_PACE, Pace

_processes = 1


def divide(processes: int) -> None:
    """Share this machine's cores equally among so many processes. Call it before anything counts the cores."""
    global _processes
    _processes = processes


@cache
def count() -> int:
    """This process's part of the cores within its affinity mask and its container's CPU quota."""
    return max(1, int(joblib.cpu_count()) // _processes)


class _Task:
    """A call that another thread makes if it gets to it in time. An executor's futures would cost 70 µs more."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._lock, self._errors = threading.Lock(), list[BaseException]()

    def run(self) -> None:
        with self._lock:
            try:
                if self._work:
                    self._work()
            except BaseException as error:
                self._errors.append(error)

    def finish(self) -> None:
        """Wait for the call if it has begun, and otherwise drop it."""
        with self._lock:
            self._work = None
        if self._errors:
            raise self._errors.pop()


@cache
def _queue(process: int) -> SimpleQueue[_Task]:
    """The tasks of this process's other threads, which the first call starts."""
    tasks = SimpleQueue[_Task]()

    def serve() -> None:
        while True:
            tasks.get().run()

    for _ in range(count() - 1):
        threading.Thread(target=serve, name="gausscore-kernel", daemon=True).start()
    return tasks


def share(work: Callable[[int], object], threads: int, pace: Pace = FULL_PACE) -> None:
    """Call `work(thread)` here and on up to `threads` − 1 more threads. Any one call must be able to do it all."""
    others = [_Task(partial(work, thread)) for thread in range(1, min(threads, count() - pace.is_shared))]
    for other in others:
        _queue(os.getpid()).put(other)
    work(0)
    for other in others:
        other.finish()
