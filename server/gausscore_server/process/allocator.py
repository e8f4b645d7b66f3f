"""Settings of the C library's memory allocator, for the server's own process."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_LARGEST_KEPT_BYTES = 32 << 20


def keep_freed_memory() -> None:
    """Let glibc reuse freed arrays. If it returns them to the system, page faults take half of a call with tensors.

    These are the thresholds that glibc would reach by itself after freeing one block of the largest size. With a
    single arena, every thread reuses what the others have freed; most allocate under the GIL, and so in turns anyway.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BYTES)
        mallopt(_M_ARENA_MAX, 1)
