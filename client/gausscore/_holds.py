"""Snapshots that last for as long as the caller refers to them."""

import collections
import os
import weakref

from gausscore._affinity import Affinity
from gausscore._leases import Leases


class Hold:
    """Shared by the handles on one snapshot. A pickled copy holds nothing."""


class Holds:
    """A client's snapshots that no handle refers to any more.

    A finaliser must not wait for a server, so their names travel with the client's next snapshot, or with the end of
    a trainer. If neither comes, their leases run out.
    """

    def __init__(self, leases: Leases, affinity: Affinity) -> None:
        self._leases, self._affinity = leases, affinity
        self._released: collections.deque[str] = collections.deque()

    def hold(self, name: str) -> Hold:
        hold = Hold()
        weakref.finalize(hold, self._release, name, os.getpid())
        return hold

    def take_released(self) -> list[str]:
        names = []
        try:
            while True:
                names.append(self._released.popleft())
        except IndexError:
            return names

    def _release(self, name: str, process: int) -> None:
        if process == os.getpid():  # the parent of a forked child may still use it
            self._leases.drop(name)
            self._affinity.models.discard(name)
            self._released.append(name)
