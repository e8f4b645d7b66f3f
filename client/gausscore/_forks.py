"""Makes a fork safe while gRPC calls are in flight, as they are when a DataLoader starts its workers.

In a forked child, gRPC restarts its I/O threads. They fail the inherited calls, and wake whoever waited for them. But
gRPC's record of a waiting thread lies on that thread's stack, and the child reuses the stacks of the threads that it
did not inherit. A few children in a hundred then crash, so no thread may wait inside gRPC at the moment of a fork:

- A unary call waits on its caller's thread, and is short. A fork lets those finish, and holds back new ones.
- Streams may last for hours, but one thread waits for all the streams of a channel. A fork pauses it in a callback.
- An embedded server's event loop is paused in the same way, or the child might inherit a lock that it held.
- The poller thread of `grpc.aio` cannot be paused. It gets a stack that is too small for the child's threads to reuse.
"""

import asyncio
import concurrent.futures.thread  # noqa: F401  # so that its fork hook, which stops every pool, runs after ours
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from gausscore.errors import FailedPrecondition

PING = "/grpc.health.v1.Health/Check"
_WAIT_SECONDS = 5.0  # seconds that a fork waits for a thread to leave gRPC
_SETTLE_SECONDS = 0.005  # for gRPC's own threads to finish what the paused ones began
_POLLER_STACK = 1 << 20
_VERBOSITY = "GRPC_VERBOSITY"
_GRPC_PAUSES_STREAMS = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower() in ("1", "true", "yes")
"""Whether the user has asked grpcio itself to pause the threads of streams, and to cancel a child's copies."""


class _Gate:
    """A thread calls gRPC within `with gate`. A fork waits for those inside, and keeps the others out."""

    def __init__(self) -> None:
        self.inherited_poller = self.installed = False
        self._reset()

    def _reset(self) -> None:
        self.lock = threading.RLock()  # a fork holds it from start to end
        self.loops: set[asyncio.AbstractEventLoop] = set()  # of embedded servers
        self._inside: list[None] = []
        self._empty, self._forked = threading.Event(), threading.Event()
        self._streams: weakref.WeakKeyDictionary[Any, grpc.Channel] = weakref.WeakKeyDictionary()
        self._open: dict[Any, grpc.Channel] = {}
        self._forking = self._has_poller = False

    def __enter__(self) -> None:
        with self.lock:
            self._inside.append(None)

    def __exit__(self, *_: object) -> None:
        self._inside.pop()
        if self._forking and not self._inside:
            self._empty.set()

    def follow(self, stream: Any, channel: grpc.Channel) -> None:
        """Note a streaming call, begun within the gate."""
        if not _GRPC_PAUSES_STREAMS:
            self._streams[stream] = channel

    def before_fork(self) -> None:
        self.lock.acquire()
        self._empty, self._forked = threading.Event(), threading.Event()
        self._forking = True
        if self._inside:
            self._empty.wait(_WAIT_SECONDS)
        self._open = {stream: channel for stream, channel in self._streams.copy().items() if not stream.done()}
        for channel in set(self._open.values()):
            _pause(functools.partial(_call_from, channel), self._forked)
        for loop in self.loops.copy():
            _pause(loop.call_soon_threadsafe, self._forked)
        self._has_poller = any(thread.name.endswith("(_poll_wrapper)") for thread in threading.enumerate())
        if self._open or self._has_poller:
            time.sleep(_SETTLE_SECONDS)

    def in_parent(self) -> None:
        self._forking, self._open = False, {}
        self._forked.set()
        self.lock.release()

    def in_child(self) -> None:
        self.inherited_poller |= self._has_poller
        if self._open:
            threading.Thread(target=_cancel_all, args=(list(self._open),), name="gausscore-fork", daemon=True).start()
        self._reset()


def _pause(schedule: Callable[[Callable[[], None]], object], until: threading.Event) -> None:
    """Keep a thread out of gRPC, in a callback that `schedule` has it run."""
    paused = threading.Event()

    def hold() -> None:
        paused.set()
        until.wait()

    with contextlib.suppress(ValueError, RuntimeError):  # its channel or its loop has just been closed
        schedule(hold)
        paused.wait(_WAIT_SECONDS)


def _call_from(channel: Any, callback: Callable[[], None]) -> None:
    """Run a callback on the thread that waits for a channel's streams, by way of a call that expires at once."""
    while not channel.unary_unary(PING).future(b"", timeout=0).add_callback(callback):
        pass


def _cancel_all(streams: list[Any]) -> None:
    """Cancel a child's copies of calls. This has its own thread, as it blocks if the fork copied a held lock."""
    for stream in streams:
        stream.cancel()
    time.sleep(_WAIT_SECONDS)  # when a thread ends, glibc unmaps unused stacks, which gRPC may still be reading


@contextlib.contextmanager
def starting_grpc() -> Iterator[None]:
    """Surrounds the opening of a channel. The first one installs the fork hooks, which an import alone must not.

    It also asks gRPC to log only errors, or it prints notices at every fork and whenever a server stops. gRPC has only
    an environment variable for that, and reads it once, as it starts.
    """
    with gate.lock:
        if not gate.installed and hasattr(os, "register_at_fork"):  # Windows has no fork
            os.register_at_fork(before=gate.before_fork, after_in_parent=gate.in_parent, after_in_child=gate.in_child)
        is_quieted = not gate.installed and _VERBOSITY not in os.environ
        gate.installed = True
        if is_quieted:
            os.environ[_VERBOSITY] = "ERROR"
        try:
            yield
        finally:
            if is_quieted:
                del os.environ[_VERBOSITY]


@contextlib.contextmanager
def starting_asyncio() -> Iterator[None]:
    """Surrounds what may be this process's first use of `grpc.aio`, which starts the poller."""
    if gate.inherited_poller:
        raise FailedPrecondition(
            "gRPC's asyncio support cannot run in a process forked from one that was using it, for an embedded server"
            " or an AsyncClient; use a gausscore.Client here, or start this process with the 'spawn' method"
        )
    with starting_grpc():
        usual = threading.stack_size(_POLLER_STACK)
        try:
            yield
        finally:
            threading.stack_size(usual)


gate = _Gate()
