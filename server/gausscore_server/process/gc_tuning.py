"""Keeping Python's garbage collector away from the many objects that a command imports, and never drops."""

import atexit
import gc

_USUAL = gc.get_threshold()


def relax() -> None:
    """Collect seldom, and not at the exit. That saves a short command a third of its time."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def settle() -> None:
    """From here on, keep pauses short: collect as usual, but nothing that exists already."""
    gc.freeze()
    gc.set_threshold(*_USUAL)
