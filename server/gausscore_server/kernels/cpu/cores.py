"""The cores that this process may use, and one call shared among them.

These are plain threads around kernels that release the GIL. Numba's own pools would spin between calls,
on cores that the event loop needs, and either abort on concurrent use or do not survive a fork.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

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


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count() - 1, thread_name_prefix="gausscore-kernel")


def share(work: Callable[[int], object], threads: int, pace: Pace = FULL_PACE) -> None:
    """Call `work(thread)` here and on up to `threads` − 1 more threads. Any one call must be able to do it all."""
    threads = min(threads, count() - pace.is_shared)
    others = [_pool(os.getpid()).submit(work, thread) for thread in range(1, threads)]
    work(0)
    for other in others:
        if not other.cancel():
            other.result()
