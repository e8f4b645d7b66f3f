"""A call's deadline, and whether to try again after a failure. It does no I/O, so both clients share it.

gRPC's own retries are switched off. On a call that streams its request they can abort the process or hang past the
deadline, and they cannot move to a new connection, which is the only way to another replica behind a TCP balancer.
"""

import random
import time
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from gausscore import errors
from gausscore._calls import Call
from gausscore._connection import Connection
from gausscore._options import as_timeout
from gausscore.v1 import messages, query_service_pb2
from gausscore.v1.targets import SERVER_HEADER

T = TypeVar("T")
_PATIENCE_SECONDS = 3.0  # how long a call waits for a server, unless its client is to wait for ready
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_QUICK_TRIES = 24  # after an unready server, since each new connection may lead to a ready one
_JITTER = random.SystemRandom()  # the `random` module's own generator belongs to the caller, who may have seeded it
# A gausscore server describes each of its own failures in a trailer. Without one, these mean a broken connection.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL)


@dataclass
class Failure(Exception):
    """How one attempt at a call failed."""

    error: errors.Error
    begun: bool = True
    """False if it is certain that no server acted on the request."""
    declined: bool = False
    """A server answered, but it is not ready, or it is not the one that the call asked for."""
    server: str | None = None
    """The id of the server that declined, if it gave one."""

    @staticmethod
    def of(error: Any, target: str) -> "Failure":
        """The failure that a `grpc.RpcError` describes."""
        trailers, code = dict(tuple(error.trailing_metadata() or ())), error.code()
        if messages.FAILURE_TRAILER in trailers:
            described = messages.read_failure(query_service_pb2.Failure.FromString(trailers[messages.FAILURE_TRAILER]))
            server = trailers.get(SERVER_HEADER) if isinstance(described, errors.Unavailable) else None
            return Failure(described, begun=not server, declined=bool(server), server=server)
        if code in _BROKEN:
            return Failure(errors.Unavailable(f"no gausscore server answers at {target}: {error.details()}"))
        return Failure(errors.for_status(code.name)(error.details() or code.name))


def whole(response: T | None) -> T:
    """A call's response. When a connection breaks, gRPC may report a success that lacks one."""
    if response is None:
        raise Failure(errors.Unavailable("the call ended without a whole response"))
    return response


class Retries:
    """The attempts at one call, which all share its deadline."""

    failures = 0  # in a row
    _failing_since = 0.0
    _was_cancelled = False
    _latest: errors.Error | None = None

    def __init__(self, call: Call[Any], connection: Connection) -> None:
        self._method, self._connection = call.method, connection
        if call.timeout is not None:
            self.timeout = as_timeout(call.timeout)
        else:
            self.timeout = None if call.is_large() else connection.timeout
        self._start = time.monotonic()

    def remaining(self) -> float | None:
        """The seconds left, or None without a deadline. It raises once none are left."""
        if self.timeout is None:
            return None
        if (seconds := self.timeout - (time.monotonic() - self._start)) <= 0:
            raise self.expired()
        return seconds

    def expired(self) -> errors.DeadlineExceeded:
        cause = f"; the last attempt failed: {self._latest}" if self._latest else ""
        return errors.DeadlineExceeded(f"no answer within {self.timeout:g} s{cause}")

    def pause_after(self, failure: Failure, searching: bool) -> float:
        """The seconds to wait before the next attempt. If there is to be none, it raises the call's error.

        A call is `searching` while it tries one connection after another for the server that it must reach.
        """
        error, now = failure.error, time.monotonic()
        if searching:  # the affinity limits how long a search lasts
            self.failures = 0
            return 0
        if not self.failures:
            self._failing_since = now
        self._check_repeatable(failure)
        if now - self._failing_since > _PATIENCE_SECONDS and not self._connection.wait_for_ready:
            raise error
        doublings = max(0, self.failures - _QUICK_TRIES) if failure.declined else self.failures
        pause = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(doublings, 16), _LONGEST_PAUSE_SECONDS)
        self.failures, self._latest = self.failures + 1, error
        return min(pause * _JITTER.uniform(0.5, 1), self.remaining() or pause)

    def _check_repeatable(self, failure: Failure) -> None:
        error = failure.error
        if isinstance(error, errors.Cancelled):
            self.remaining()  # a transport cancels a call that gRPC has not ended at its deadline
        if isinstance(error, errors.Unavailable):
            if failure.begun and not self._method.retry:  # a repeat could undo or misreport another caller's change
                raise errors.Unavailable(f"{error}; the change may or may not have been made")
        elif isinstance(error, errors.Cancelled) and self._method.retry:
            # gRPC cancels the calls that a server has not read when it stops, or when too many arrive at once.
            # One more attempt tells the two apart, and adds little to an overload.
            if self._was_cancelled:
                raise errors.ResourceExhausted("the server is busy: it turned the call away unread; try again shortly")
            self._was_cancelled = True
        else:
            raise error
