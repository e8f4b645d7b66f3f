"""Keeps a client's temporary models alive for as long as the client is open and its process runs."""

import math
import os
import threading
from dataclasses import dataclass

from gausscore._calls import Call
from gausscore._connection import Connection
from gausscore._transports import BlockingTransport
from gausscore.errors import Error, NotFound
from gausscore.v1 import model_service_pb2 as pb
from gausscore.v1.methods import METHODS

_RENEWALS = 4  # in a lease's time, so it outlasts a few that fail


@dataclass(eq=False)
class _Lease:
    seconds: float


class Leases:
    """One set of leases for each process: a forked child neither renews its parent's nor ends them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._renewers: dict[int, _Renewer] = {}

    def __reduce__(self) -> tuple[type, tuple[Connection]]:
        return Leases, (self._connection,)

    def keep(self, name: str, seconds: float) -> None:
        self._renewers.setdefault(os.getpid(), _Renewer(self._connection)).keep(name, _Lease(seconds))

    def drop(self, name: str) -> None:
        if renewer := self._renewers.get(os.getpid()):
            renewer.drop(name)

    def close(self) -> None:
        if renewer := self._renewers.pop(os.getpid(), None):
            renewer.close()


class _Renewer:
    """Renews from a thread, for the asyncio client too, whose event loop a training step may block."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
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
        """Forget a name; with `lease`, only if no later upload has taken it."""
        with self._changed:
            if lease in (None, self._leases.get(name)):
                self._leases.pop(name, None)

    def close(self) -> None:
        with self._changed:
            self._leases.clear()
            self._changed.notify()

    def _due(self) -> dict[str, _Lease]:
        """Wait for the next round of renewals. There are none if the thread is to end."""
        with self._changed:
            if self._leases:
                self._changed.wait(self._interval)
            if not self._leases:
                self._interval = math.inf
            return self._leases.copy()

    def _run(self) -> None:
        transport = BlockingTransport(self._connection)
        while leases := self._due():
            for name, lease in leases.items():
                request, timeout = pb.GetModelRequest(model=pb.ModelRef(name=name)), lease.seconds / _RENEWALS
                try:
                    transport.send(Call(METHODS["GetModel"], request, lambda *_: None, timeout=timeout, sticky=True))
                except NotFound:
                    self.drop(name, lease)
                except Error:
                    continue
        transport.close()
