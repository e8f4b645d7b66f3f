"""Keeps a client's temporary models alive for as long as the client is open and its process runs."""

import os
import threading

from gausscore._calls import Call
from gausscore._connection import Connection
from gausscore._transports import BlockingTransport
from gausscore.errors import Error, NotFound
from gausscore.v1 import model_service_pb2 as pb

_GET_MODEL = pb.DESCRIPTOR.services_by_name["ModelService"].methods_by_name["GetModel"]


class Leases:
    """Renews from a thread, for the asyncio client too, whose event loop a training step may block."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._names: set[str] = set()
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._renewing_in: int | None = None

    def __reduce__(self) -> tuple[type, tuple[Connection]]:
        return Leases, (self._connection,)

    def keep(self, name: str, seconds: float) -> None:
        with self._lock:
            if self._renewing_in != os.getpid():
                self._renewing_in, self._names = os.getpid(), set()
                threading.Thread(target=self._renew, args=(seconds / 4,), name="gausscore-leases", daemon=True).start()
            self._names.add(name)

    def drop(self, name: str) -> None:
        self._names.discard(name)

    def close(self) -> None:
        self._stop.set()

    def _renew(self, interval: float) -> None:
        transport = BlockingTransport(self._connection)
        while not self._stop.wait(interval):
            for name in self._names.copy():
                request = pb.GetModelRequest(model=pb.ModelRef(name=name))
                try:
                    transport.send(Call(_GET_MODEL, request, lambda *_: None, timeout=interval, home=True))
                except NotFound:
                    self.drop(name)
                except Error:
                    continue  # a lease outlasts three missed renewals
        transport.close()
