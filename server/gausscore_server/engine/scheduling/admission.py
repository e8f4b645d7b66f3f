"""Admitting or refusing calls, so that the queue stays bounded in calls, in bytes and in work."""

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

from gausscore.errors import InvalidArgument, ResourceExhausted
from gausscore_server.engine.limits import Limits
from gausscore_server.engine.scheduling import cost
from gausscore_server.engine.scheduling.scheduler import Job, Scheduler, alone
from gausscore_server.engine.scheduling.workers import Lane, Workers
from gausscore_server.engine.store.indexes import IndexBuilder
from gausscore_server.engine.telemetry import MethodMeters
from gausscore_server.kernels.interface import Backend
from gausscore_server.ops.steps import Steps

T = TypeVar("T")
Item = TypeVar("Item")
INLINE_BYTES = 1 << 14
"""Work on up to this many bytes is done on the event loop, as handing it to a thread would take longer."""
_SHORT_BYTES = 1 << 20
_SMALL_CALL_BYTES = 1 << 16


class Admission:
    """What the calls in progress hold. Only the event loop touches it."""

    def __init__(self, limits: Limits, backend: Backend, workers: Workers, indexes: IndexBuilder) -> None:
        self.limits, self.workers, self.indexes = limits, workers, indexes
        self.scheduler, self.slice_seconds = Scheduler(backend.is_host), backend.slice_seconds
        self.calls = self.bytes = self.online_jobs = self.long_jobs = 0
        self.online_seconds = 0.0
        self.small_call_bytes = min(_SMALL_CALL_BYTES, limits.max_queue_bytes // limits.max_queue_calls)
        """Any call may hold this much, even if large calls have filled the queue."""

    def admit(self, meters: MethodMeters) -> "Ticket":
        if self.calls >= self.limits.max_queue_calls:
            raise self.full("calls in progress", "max_queue_calls")
        self.calls += 1
        return Ticket(self, meters)

    def full(self, what: str, limit: str) -> ResourceExhausted:
        return ResourceExhausted(f"the server is busy: its {what} are at {self.limits.cite(limit)}; try again shortly")


class Ticket:
    """One admitted call: its share of the server's memory, held until `release`, and its way to the device."""

    __slots__ = ("_admission", "_bytes", "_is_long", "limits", "meters")

    def __init__(self, admission: Admission, meters: MethodMeters) -> None:
        self._admission, self.limits, self.meters = admission, admission.limits, meters
        self._bytes, self._is_long = 0, False

    def release(self) -> None:
        self._admission.calls -= 1
        self._admission.bytes -= self._bytes
        self._admission.long_jobs -= self._is_long

    def check_request_size(self, size: int) -> None:
        if size > self.limits.max_request_bytes:
            raise self._too_large("request", size, "max_request_bytes")

    def check_request(self, size: int) -> None:
        """Refuse a request that is about to arrive, if it is too large or the queue is too full for it now."""
        self.check_request_size(size)
        self._check_free(size)

    def reserve_request(self, size: int) -> None:
        self.check_request_size(size)
        self.reserve_working(size)

    def reserve_result(self, size: int) -> None:
        """Reserve a result's bytes before it is allocated."""
        if size > self.limits.max_result_bytes:
            raise self._too_large("result", size, "max_result_bytes")
        self.reserve_working(size)

    def reserve_working(self, size: int) -> None:
        """Reserve the bytes of the copies, indexes and other temporary arrays that the call is about to make."""
        if self._bytes + size > self._admission.small_call_bytes:
            self._check_free(size)
        self._admission.bytes += size
        self._bytes += size

    def reserve_long_job(self) -> None:
        """Claim a place among the long jobs. The call keeps it, so that it is never refused halfway."""
        if not self._is_long:
            if self._admission.long_jobs >= self.limits.max_long_jobs:
                raise self._admission.full("long jobs", "max_long_jobs")
            self._admission.long_jobs += 1
            self._is_long = True

    def _check_free(self, size: int) -> None:
        admission, own = self._admission, self._bytes + size
        if own > self.limits.max_queue_bytes:
            raise self._too_large("call", own, "max_queue_bytes")
        if admission.bytes + size > self.limits.max_queue_bytes and own > admission.small_call_bytes:
            raise admission.full("queued bytes", "max_queue_bytes")

    def _too_large(self, what: str, size: int, limit: str) -> InvalidArgument:
        return InvalidArgument(f"the {what} would take {size:,} bytes, over {self.limits.cite(limit)}; split the call")

    @property
    def scheduler(self) -> Scheduler:
        return self._admission.scheduler

    @property
    def indexes(self) -> IndexBuilder:
        return self._admission.indexes

    async def offload(self, work: Callable[[], T], size: int) -> T:
        """Do work on the host that handles about `size` bytes: at once if that is little, else on a worker thread."""
        if size <= INLINE_BYTES:
            return work()
        return await self._admission.workers.run(work, Lane.SHORT if size <= _SHORT_BYTES else Lane.LONG)

    async def offload_steps(self, steps: Steps[T]) -> T:
        """Do long work on a worker thread, where it stops at its next `yield` if the caller leaves."""
        return await self._admission.workers.run_steps(steps, Lane.LONG)

    async def run(self, steps: Steps[T], slices: float = math.inf) -> T:
        """Run work by itself: as a long job or, if it is known to take few `slices`, among the online calls."""
        if cost.is_online(slices):
            return await self.batch(alone, steps, key=object(), slices=1, is_brief=cost.is_brief(slices))
        self.reserve_long_job()
        return await self.scheduler.run_long(steps, self.meters)

    async def batch(
        self, compute: Callable[[list[Item]], Steps[list[T]]], item: Item, key: Hashable, slices: float, is_brief: bool
    ) -> T:
        """Run an online call, together with those of the same `key` that wait with it."""
        admission, seconds = self._admission, slices * self._admission.slice_seconds
        if admission.online_jobs and admission.online_seconds > self.limits.max_queue_seconds:
            raise admission.full("queued seconds of work", "max_queue_seconds")
        admission.online_jobs += 1
        admission.online_seconds += seconds
        try:
            result: T = await admission.scheduler.run(Job(compute, item, key, slices, is_brief, self.meters))
            return result
        finally:
            admission.online_jobs -= 1
            admission.online_seconds -= seconds
