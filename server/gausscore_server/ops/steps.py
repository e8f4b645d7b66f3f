"""Long work as a generator that yields between slices, so that other work can run in between."""

import time
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

T = TypeVar("T")
_PAGE, _MAPPED_AT_ONCE = 1 << 12, 1 << 23  # bytes

Steps: TypeAlias = Generator[None, None, T]
"""Work of about two milliseconds from one yield to the next. The generator returns its result."""


def parts(count: int, most: int) -> Iterator[slice]:
    """Slices of nearly equal length, at most `most` (but at least 1), that cover range(count)."""
    number = -(-count // max(1, most))
    return (slice(i * count // number, (i + 1) * count // number) for i in range(number))


def pause(*block: slice) -> Steps[None]:
    """Yield before each part, or block of several axes, but the first. Work of a single part takes a single turn."""
    if any(part.start for part in block):
        yield


def mapped(array: NDArray[Any]) -> Steps[NDArray[Any]]:
    """A new array, whose pages are mapped a few at a time. Writing a column of it would map them all in one slice."""
    values, most = array.reshape(-1), _MAPPED_AT_ONCE // array.itemsize
    for start in range(most, len(values), most):
        values[start : start + most : _PAGE // array.itemsize] = 0
        yield
    return array


def advance(steps: Steps[T], seconds: float) -> list[T]:
    """Run work for at least a step and about so long. Returns its result in a list, which is empty if more is left."""
    end = time.perf_counter() + seconds
    try:
        next(steps)
        while time.perf_counter() < end:
            next(steps)
    except StopIteration as stop:
        return [stop.value]
    return []


def complete(steps: Steps[T]) -> T:
    """Run work to its end."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result
