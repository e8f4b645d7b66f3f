"""Keeping what was made for some queries, which come back for each slice of their scan."""

from collections.abc import Callable
from typing import Generic, TypeVar

from gausscore_server.kernels.interface import Queries

T = TypeVar("T")
_KEPT = 4  # a few scans take turns


class Recent(Generic[T]):
    def __init__(self) -> None:
        self._kept: list[tuple[Queries, T]] = []

    def get(self, queries: Queries, make: Callable[[Queries], T]) -> T:
        """What `make` gave for this very object, or gives now."""
        found = next((each for each in self._kept if each[0] is queries), None) or (queries, make(queries))
        self._kept = [found, *(each for each in self._kept if each is not found)][:_KEPT]
        return found[1]
