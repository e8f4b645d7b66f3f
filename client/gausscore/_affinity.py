"""Which replica took a client's writes, so that its later calls on those models go to the same one."""

import time

_TRIES_PER_REPLICA = 16  # with random balancing, a search then misses a live server once in about 100,000
_SLOW_SEARCH_SECONDS, _SLOW_SEARCH_TRIES = 3.0, 6  # it also ends past both of these, as when the server is frozen
_FORGET_SECONDS = 10.0  # a search that no call has carried on for this long starts again
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.5, 60.0


class Affinity:
    """The names of the models that a client has changed, and the id of the server that took its latest change.

    Calls on those models ask for that server by id. Any other declines them, and the client searches for the right one
    by opening new connections. If the search fails, any replica may answer until the next one; searches get rarer the
    longer the server stays away. A forked or pickled copy of a client keeps the names and the id.
    """

    def __init__(self, models: set[str] | None = None, server: str | None = None) -> None:
        self.models, self._server = models or set(), server
        self.found()

    def __reduce__(self) -> tuple[type, tuple[set[str], str | None]]:
        return Affinity, (self.models.copy(), self._server)

    def wanted(self) -> str | None:
        """The id of the server that a call must reach, or None if any will do."""
        return self._server if time.monotonic() >= self._next_search else None

    def wrote_to(self, server: str) -> None:
        self._server = server
        self.found()

    def found(self) -> None:
        """Note that the wanted server has answered."""
        self._tries: list[tuple[float, str]] = []  # when each was made, and whom it met
        self._missed_since: float | None = None
        self._next_search = 0.0

    def search_past(self, other: str) -> bool:
        """Note that a new connection led to another server, and return whether the search goes on."""
        now, tries = time.monotonic(), self._tries
        tries = [*tries, (now, other)] if tries and now - tries[-1][0] < _FORGET_SECONDS else [(now, other)]
        seconds = now - tries[0][0]
        is_thorough = len(tries) >= _TRIES_PER_REPLICA * len({server for _, server in tries})
        if not is_thorough and (seconds < _SLOW_SEARCH_SECONDS or len(tries) < _SLOW_SEARCH_TRIES):
            self._tries = tries
            return True
        since = self._missed_since = self._missed_since or now
        rest = max(_SHORTEST_REST_SECONDS, 4 * seconds, (now - since) / 4)
        self._tries, self._next_search = [], now + min(rest, _LONGEST_REST_SECONDS)
        return False
