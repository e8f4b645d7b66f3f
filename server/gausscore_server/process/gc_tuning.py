"""Settings that keep Python's garbage collector from scanning imported modules, which are never freed."""

import atexit
import gc
import sys

_USUAL = gc.get_threshold()


def relax() -> None:
    """Collect seldom, and skip the collection at exit. That saves a short command a third of its time."""
    gc.set_threshold(200_000)
    # Triton's bindings print a long report of leaks if their objects are not collected at exit.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())


def settle() -> None:
    """Collect as often as usual again, but skip every object that exists now, so that pauses stay short."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
