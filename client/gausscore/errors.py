"""What can go wrong. Each class carries its gRPC status, so the server raises the class that the caller catches."""

from typing import ClassVar


class Error(Exception):
    """The base of every failure. `field` and `index` locate bad input, where one value is to blame."""

    status: ClassVar[str] = "UNKNOWN"

    def __init__(self, message: str, field: str | None = None, index: tuple[int, ...] | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.index = index


class InvalidArgument(Error, ValueError):
    """The input is wrong, or past a stated limit; sending it again will not help."""

    status = "INVALID_ARGUMENT"


class NotFound(Error):
    """The server holds no model, or no trainer, of that name."""

    status = "NOT_FOUND"


class FailedPrecondition(Error):
    """The server's state forbids the call: it holds another version, say, or its disk is read-only."""

    status = "FAILED_PRECONDITION"


class ResourceExhausted(Error):
    """The server's queue, memory or disk is full."""

    status = "RESOURCE_EXHAUSTED"


class Unavailable(Error):
    """The server cannot be reached, or is stopping."""

    status = "UNAVAILABLE"


class DeadlineExceeded(Error, TimeoutError):
    """No answer came in time."""

    status = "DEADLINE_EXCEEDED"


class Cancelled(Error):
    """The call was given up, or its client closed."""

    status = "CANCELLED"


class Unauthenticated(Error):
    """The token is missing or wrong."""

    status = "UNAUTHENTICATED"


class PermissionDenied(Error):
    """The caller may query, but not change models."""

    status = "PERMISSION_DENIED"


class Internal(Error):
    """A fault in the server, whose log has the details."""

    status = "INTERNAL"


def for_status(status: str) -> type[Error]:
    """The class for the name of a gRPC status code."""
    return next((kind for kind in Error.__subclasses__() if kind.status == status), Error)


def quote(text: str) -> str:
    """A caller's text for a message: escaped, and short enough for gRPC's status."""
    return repr(text) if len(text) <= 80 else f"{text[:80]!r}…"
