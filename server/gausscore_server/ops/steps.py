"""Long work as a generator that yields between slices, so that other work can run in between."""

import time
from collections.abc import Generator, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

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
