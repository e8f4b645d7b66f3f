"""The compute thread: it batches online calls, and takes turns between them and the slices of long work.

Batches form while the device is busy, so a lone call waits for nothing. Each round gives one slice to every online
batch and one slice to one long job, so an online call waits for one round at most, and long jobs still finish.
A brief call that finds the thread idle runs on the event loop, because waking the thread would double its time.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gausscore.errors import ResourceExhausted
from gausscore_server.engine.scheduling.workers import until_done
from gausscore_server.engine.telemetry import MethodMeters
from gausscore_server.kernels.scan import SLICE_SECONDS, Pace
from gausscore_server.ops.steps import Steps, complete

T = TypeVar("T")
_BATCH_CALLS = 256
_BATCH_SLICES = 1.0
_BATCH_SHARERS = 32  # however large a table is, this many similar calls may share one pass over it
_BUSY, _FULL = 3, 12  # after a batch of _BUSY calls or more, the next one waits to gather up to _FULL
# While the event loop computes, it cannot see other calls arrive. So one lone call in this many goes to the thread.
_THREAD_EVERY = 16
_SHARED_SECONDS = 0.1  # for this long after an online call, long work expects another
_YIELD_SECONDS = 0.0002
_STUCK_SECONDS = 120


@dataclass(slots=True, eq=False)
class Job:
    """One call's work. `compute` takes the items of a batch of jobs with one batch key, and gives a result for each."""

    compute: Callable[[list[Any]], Steps[list[Any]]]
    item: Any
    key: Hashable | None  # None for a long job, which runs alone
    slices: float
    is_brief: bool
    meters: MethodMeters
    future: asyncio.Future[Any] = field(init=False)  # it and the next are set when the job is queued
    queued: float = field(init=False)
    is_cancelled: bool = False
    is_over: bool = False  # whether the compute thread has let go of it


def alone(items: list[Steps[T]]) -> Steps[list[T]]:
    """The `compute` of a job that shares its batch with no other."""
    return [(yield from items[0])]


class _Batch:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.steps = jobs[0].compute([job.item for job in jobs])
        self.started = 0.0
        self.seconds = 0.0

    def advance(self) -> list[Any] | Exception | None:
        """Run one slice. Returns the work's results or its error, or None if there is more to do."""
        start = time.perf_counter()
        self.started = self.started or start
        try:
            return next(self.steps)
        except StopIteration as stop:
            results: list[Any] = stop.value
            return results
        except MemoryError:
            return ResourceExhausted("the device ran out of memory for this call")
        except Exception as error:
            return error
        finally:
            self.seconds += time.perf_counter() - start


class Scheduler:
    def __init__(self, is_host: bool) -> None:
        """The event loop computes only if the back end `is_host`, since a GPU or another process might hang it."""
        self._is_host, self.pace = is_host, Pace()
        self._leaving: set[Job] = set()  # cancelled jobs whose callers wait for the compute thread to drop them
        self._loop = asyncio.get_running_loop()
        self._wake = threading.Condition(threading.Lock())
        self._waiting: dict[Hashable, deque[Job]] = {}
        self._online: dict[Hashable, _Batch] = {}
        self._long: deque[_Batch] = deque()
        self._stopping = self._is_idle = False
        self._lone = 0  # calls in a row that found the thread idle
        self._busy_since: float | None = None
        self._gather_seconds = self._last_online = 0.0
        self._thread = threading.Thread(target=self._work, name="gausscore-compute", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.perf_counter() - since < _STUCK_SECONDS)

    async def run(self, job: Job) -> Any:
        """A job's result. Cancelling drops the job, between slices if it has begun, and returns only once it has."""
        self._lone = self._lone + 1 if self._is_idle else 0
        if job.is_brief and self._is_host and self._is_idle and self._lone % _THREAD_EVERY != 1:
            return _run_here(job)
        self._submit(job)
        try:
            return await job.future
        except asyncio.CancelledError:
            job.is_cancelled = True
            if not (job.is_over or self._stopping or self._withdraw(job)):
                job.future = self._loop.create_future()
                self._leaving.add(job)
                await until_done(job.future)
                self._leaving.remove(job)
            raise
        finally:
            del job  # an error's traceback leads back to this frame, and that cycle would keep the model in memory

    async def run_long(self, steps: Steps[T], meters: MethodMeters) -> T:
        result: T = await self.run(Job(alone, steps, None, 0, False, meters))
        return result

    def _withdraw(self, job: Job) -> bool:
        """Take an online job out of its queue, and say whether it was still there."""
        with self._wake:
            if job not in (queue := self._waiting.get(job.key, deque())):
                return False
            queue.remove(job)
            if not queue:
                del self._waiting[job.key]
            return True

    def _submit(self, job: Job) -> None:
        job.future, job.queued = self._loop.create_future(), time.perf_counter()
        with self._wake:
            if job.key is None:
                self._long.append(_Batch([job]))
            else:
                self._waiting.setdefault(job.key, deque()).append(job)
            self._is_idle = False
            self._wake.notify()

    def stop(self) -> None:
        with self._wake:
            self._stopping = True
            self._wake.notify()
        self._thread.join(5)
        _release(list(self._leaving))

    def _work(self) -> None:
        while self._round():
            pass

    def _wait_for_more(self) -> None:
        """After a large batch, let the next one fill for as long as calls keep coming.

        gRPC hands over its backlog one call at a time. Taken as they come, batches stay small,
        and spend the cores and the GIL that the event loop needs to catch up.
        """
        seconds, self._gather_seconds, before = self._gather_seconds, 0.0, -1
        while seconds:
            waiting = sum(map(len, list(self._waiting.values())))  # a copy, as the event loop adds keys meanwhile
            if waiting == before or waiting >= _FULL:
                return
            before = waiting
            time.sleep(seconds)

    def _round(self) -> bool:
        if not (self._online or self._long):
            self._wait_for_more()
        with self._wake:
            self._is_idle = not (self._waiting or self._online or self._long)
            self._wake.wait_for(lambda: not self._is_idle or self._stopping)
            for key in self._waiting.keys() - self._online.keys():
                self._form_batch(key)
        for key, batch in list(self._online.items()):
            if self._step(batch):
                del self._online[key]
        if self._long:
            batch = self._long.popleft()
            self.pace.is_shared = time.perf_counter() - self._last_online < _SHARED_SECONDS
            if not self._step(batch):
                self._long.append(batch)
            if self.pace.is_shared:  # sleep briefly, so that a thread woken on this core need not wait for its turn
                with self._wake:
                    self._wake.wait_for(lambda: self._waiting or self._online, _YIELD_SECONDS)
            self.pace.is_shared = False
        return not self._stopping

    def _form_batch(self, key: Hashable) -> None:
        queue, jobs = self._waiting[key], list[Job]()
        budget = max(_BATCH_SLICES, _BATCH_SHARERS * queue[0].slices)
        while queue and len(jobs) < _BATCH_CALLS and queue[0].slices <= budget:
            jobs.append(queue.popleft())
            budget -= jobs[-1].slices
        if not queue:
            del self._waiting[key]
        self._last_online = jobs[-1].queued
        self._online[key] = _Batch(jobs)

    def _step(self, batch: _Batch) -> bool:
        """Run one slice, and say whether the batch is over."""
        if all(job.is_cancelled for job in batch.jobs):
            batch.steps.close()
            self._loop.call_soon_threadsafe(_release, batch.jobs)
            return True
        self._busy_since = time.perf_counter()
        results = batch.advance()
        self._busy_since = None
        if results is None:
            return False
        if not isinstance(results, Exception):
            if len(batch.jobs) >= _BUSY:
                self._gather_seconds = min(batch.seconds, SLICE_SECONDS)
            self._loop.call_soon_threadsafe(_deliver, batch, results)
        elif len(batch.jobs) == 1:
            self._loop.call_soon_threadsafe(_deliver, batch, [results])
        else:  # halve it until the call to blame is alone, while the others go on sharing their work
            self._online |= {object(): _Batch(batch.jobs[first::2]) for first in (0, 1)}
        del results  # an error's traceback leads back to this frame: a cycle would keep the model in memory
        return True


def _run_here(job: Job) -> Any:
    start, meters = time.perf_counter(), job.meters
    try:
        return complete(job.compute([job.item]))[0]
    finally:
        meters.compute.observe(time.perf_counter() - start)
        meters.queue.observe(0)
        meters.batch.observe(1)


def _deliver(batch: _Batch, results: list[Any]) -> None:
    batch.jobs[0].meters.batch.observe(len(batch.jobs))
    for job, result in zip(batch.jobs, results, strict=True):
        job.meters.queue.observe(batch.started - job.queued)
        job.meters.compute.observe(batch.seconds)
        if not job.future.done():
            (job.future.set_exception if isinstance(result, Exception) else job.future.set_result)(result)
        job.is_over = True


def _release(jobs: list[Job]) -> None:
    for job in jobs:
        job.is_over = True
        job.future.cancel()
