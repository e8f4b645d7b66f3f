"""Turning an unexpected failure at start-up into an error of one line that says why."""

import contextlib
import logging
from collections.abc import Iterator

from gausscore.errors import Error, Internal

log = logging.getLogger(__name__)


def one_line(error: Exception) -> str:
    """An exception's class and its text, which CUDA and the compilers write on many lines."""
    text = " ".join(str(error).split())
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text:.300}"


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Raise whatever fails in the block as an `Error`, unless the commands already report its class in one line."""
    try:
        yield
    except (Error, OSError, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        log.debug("the start failed", exc_info=error)
        raise Internal(f"the server cannot start: {one_line(error)}") from error
