"""Ctrl-C as a request to stop, which a loop acts on at a safe point."""

import contextlib
import signal
from collections.abc import Callable, Iterator

_SIGNALS = signal.SIGINT, signal.SIGTERM  # a job scheduler sends the latter


class Interrupted(Exception):
    pass


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, so that the command removes its temporary files before it exits."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[..., None]]:
    """Gives a function that raises Interrupted once a signal has come. A second signal raises KeyboardInterrupt.

    Python raises KeyboardInterrupt wherever the program happens to be, and ignores it if that is in a finaliser.
    """
    received: list[int] = []

    def record(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt

    def check(*_: object) -> None:
        if received:
            raise Interrupted

    before = {number: signal.signal(number, record) for number in _SIGNALS}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
