"""Renews the leases on a client's temporary models and trainers, for as long as it is open and its process runs."""

import dataclasses
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from gausscore._async_transport import AsyncTransport
from gausscore._blocking_transport import BlockingTransport
from gausscore._calls import Call
from gausscore.errors import Error, NotFound

_RENEWALS = 4  # within one lease, so that it outlasts a few that fail


@dataclasses.dataclass(eq=False)
class _Lease:
    seconds: float
    renewal: Call[Any]
    renewed: float = dataclasses.field(default_factory=time.monotonic)


class Leases:
    """One set of leases for each process: a forked child neither renews its parent's nor ends them."""

    def __init__(self, transport: BlockingTransport | AsyncTransport) -> None:
        self._transport = weakref.ref(transport)
        self._renewers: dict[int, _Renewer] = {}
        weakref.finalize(transport, self.close)  # once the client and its handles are all gone

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Leases, (self._transport(),)

    def keep(self, name: str, seconds: float, renewal: Call[Any]) -> None:
        """Send `renewal` a few times every `seconds`, to the server that takes the client's writes, until `drop(name)`.

        The call must not refer to the client or to a handle, or neither would ever be collected.
        """
        lease = _Lease(seconds, dataclasses.replace(renewal, timeout=seconds / 2, sticky=True))
        self._renewers.setdefault(os.getpid(), _Renewer(self._transport)).keep(name, lease)

    def drop(self, name: str) -> None:
        if renewer := self._renewers.get(os.getpid()):
            renewer.drop(name)

    def close(self) -> None:
        if renewer := self._renewers.pop(os.getpid(), None):
            renewer.close()


class _Renewer:
    """Renews from a thread, for the asyncio client too, whose event loop a training step may block."""

    def __init__(self, transport: Callable[[], BlockingTransport | AsyncTransport | None]) -> None:
        self._transport = transport
        self._leases: dict[str, _Lease] = {}
        self._changed = threading.Condition()
        self._interval = math.inf  # while no thread runs

    def keep(self, name: str, lease: _Lease) -> None:
        with self._changed:
            self._leases[name] = lease
            if self._interval == math.inf:
                threading.Thread(target=self._run, name="gausscore-leases", daemon=True).start()
            if lease.seconds / _RENEWALS < self._interval:
                self._interval = lease.seconds / _RENEWALS
                self._changed.notify()

    def drop(self, name: str, lease: _Lease | None = None) -> None:
        """Stop renewing a name. With `lease`, do so only if no newer lease has replaced that one."""
        with self._changed:
            if lease in (None, self._leases.get(name)):
                self._leases.pop(name, None)

    def close(self) -> None:
        with self._changed:
            self._leases.clear()
            self._changed.notify()

    def _due(self) -> dict[str, _Lease]:
        """Wait for the next round, and return the leases to renew. If there are none, the thread ends."""
        with self._changed:
            if self._leases:
                self._changed.wait(self._interval)
            if not self._leases:
                self._interval = math.inf
            return self._leases.copy()

    def _run(self) -> None:
        while leases := self._due():
            for name, lease in leases.items():
                self._renew(name, lease)

    def _renew(self, name: str, lease: _Lease) -> None:
        try:
            if transport := self._transport():
                transport.blocking.send(lease.renewal)
                lease.renewed = time.monotonic()
        except Error as error:
            # Another replica may have answered while the right one was away, so one NotFound proves nothing.
            if isinstance(error, NotFound) and time.monotonic() - lease.renewed > lease.seconds:
                self.drop(name, lease)
