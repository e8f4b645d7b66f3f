"""Futures whose callbacks run on a thread of their own, so that a callback may wait for the worker that finished it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class CallbackThread:
    """Runs the callbacks of its futures one at a time, in the order in which the futures finished."""

    def __init__(self, name: str) -> None:
        self._thread: list[threading.Thread] = []
        remember = self._thread.append
        self._pool = ThreadPoolExecutor(1, name, initializer=lambda: remember(threading.current_thread()))

    def is_current(self) -> bool:
        return threading.current_thread() in self._thread

    def run(self, work: Callable[[], object]) -> None:
        try:
            self._pool.submit(work)
        except RuntimeError:  # it is closed, or the interpreter is exiting
            threading.Thread(target=work, daemon=False).start()

    def close(self) -> None:
        """Wait for the callbacks that are due, unless one of them is the caller."""
        self._pool.shutdown(wait=not self.is_current())


class RelayedFuture(Future[T]):
    """Its result is there at once, and its callbacks run later on a `CallbackThread`."""

    def __init__(self, thread: CallbackThread) -> None:
        super().__init__()
        relay = self._relay = Future[None]()
        super().add_done_callback(lambda _: thread.run(lambda: relay.set_result(None)))

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self.done():
            super().add_done_callback(fn)  # which calls it at once
        else:
            self._relay.add_done_callback(lambda _: fn(self))
