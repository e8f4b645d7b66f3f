"""Settings that keep Python's garbage collector from scanning imported modules, which are never freed."""

import atexit
import gc
import sys

_USUAL = gc.get_threshold()


def relax() -> None:
    """Collect seldom, and skip the collection at exit. That saves a short command a third of its time."""
    gc.set_threshold(1_000_000)  # more objects than the server's modules make
    # Triton's bindings print a long report of leaks if their objects are not collected at exit.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


def settle() -> None:
    """Collect as often as usual again, but skip every object that exists now, so that pauses stay short."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
    if _freeze_compiled not in gc.callbacks:
        gc.callbacks.append(_freeze_compiled)


def _freeze_compiled(phase: str, info: dict[str, int]) -> None:
    """While a thread compiles, as the first trainer's does, make full collections often and skip what outlives them.

    Numba makes hundreds of thousands of lasting objects, and each full collection would take longer than the last.
    """
    if phase == "stop" and info["generation"] and (locks := sys.modules.get("numba.core.compiler_lock")):
        is_compiling = locks.global_compiler_lock.is_locked()  # by this thread
        gc.set_threshold(*_USUAL[:2], 1 if is_compiling else _USUAL[2])
        if is_compiling and info["generation"] == 2:
            gc.freeze()
