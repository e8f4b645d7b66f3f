"""Checks of a call's small arguments, because the errors that protobuf and gRPC raise do not name the argument."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from gausscore.errors import InvalidArgument
from gausscore.v1.messages import whole_number
from gausscore.v1.model_service_pb2 import ModelRef

_FOREVER = 1e8  # seconds; much longer waits overflow the clocks of gRPC and of locks


def as_real(value: Any, field: str) -> float:
    if hasattr(value, "__float__"):
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value)
    raise InvalidArgument(f"{field} is {value!r}; it must be a number", field)


def as_timeout(value: Any) -> float | None:
    """Seconds, or None for no deadline."""
    if value is None:
        return None
    seconds = value if type(value) is float else as_real(value, "timeout")
    if math.isnan(seconds):
        raise InvalidArgument("timeout is nan; it must be a number of seconds", "timeout")
    return None if seconds > _FOREVER else seconds


def as_ks(ks: Any) -> list[int]:
    if isinstance(ks, str | bytes) or not isinstance(ks, Iterable) or getattr(ks, "ndim", 1) == 0:
        raise InvalidArgument(f"ks is {ks!r}; it must be a list of whole numbers", "ks")
    return [whole_number(k, "ks") for k in ks]


def as_frozen(frozen: Any) -> list[str]:
    """The names of the parts that need no gradient, from one name or several."""
    names = list(frozen) if isinstance(frozen, Iterable) and not isinstance(frozen, str) else [frozen]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"frozen is {frozen!r}; it must be a list of names, such as 'tail.spread'", "frozen")
    return names


def model_ref(name: str, version: str | None = None) -> ModelRef:
    try:
        return ModelRef(name=name, version="" if version is None else version)
    except (TypeError, ValueError):
        raise InvalidArgument(f"a model's name and version must be text; these are {name!r} and {version!r}") from None


def as_replaces(replaces: Any, may_be_absent: bool = True) -> str | None:
    """A write's condition: the version that the model must be at, or "" if it must not exist."""
    if replaces is None:
        return None
    if not (isinstance(replaces, str) and replaces.isascii()):
        hint = ', or "" for no model' if may_be_absent else ""
        raise InvalidArgument(f"replaces is {replaces!r}; it must be a version, as in model.version{hint}", "replaces")
    if not (replaces or may_be_absent):
        raise InvalidArgument("replaces is empty, which means no model; this call needs one", "replaces")
    return replaces
