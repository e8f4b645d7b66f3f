"""The compute thread: it batches online calls, and takes turns between them and the slices of long work.

Batches form while the device is busy, so a lone call waits for nothing. Each round gives one slice
to every online batch and one to one long job: online calls wait a slice at most, and long jobs still finish.
A brief call that finds the thread idle runs on the event loop, as waking the thread would cost as much again.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from gausscore.errors import ResourceExhausted
from gausscore_server.engine.telemetry import MethodMeters
from gausscore_server.kernels.pace import pace
from gausscore_server.ops.steps import Steps

SLICE_SECONDS = 0.002
_BATCH_CALLS = 256
_BATCH_SLICES = 1.0
_BATCH_SHARERS = 32  # however large a table is, this many like calls may share one pass over it
_CROWD, _FULL = 3, 12  # calls in a batch: from which more are waited for, and up to which
# While the event loop computes, it cannot see a crowd arrive. So of this many lone calls, the first goes to the thread.
_THREAD_EVERY = 16
_GIVE_WAY_SECONDS = 0.1  # after an online call, for which long work expects another
_YIELD_SECONDS = 0.0002
_STUCK_SECONDS = 120


@dataclass(slots=True, eq=False)
class Job:
    """One call's work. `compute` takes the items of a batch of jobs with one key, and gives a result for each."""

    compute: Callable[[list[Any]], Steps[list[Any]]]
    item: Any
    key: Hashable | None  # None for a long job, which runs alone
    slices: float
    is_brief: bool
    meters: MethodMeters
    future: asyncio.Future[Any]
    queued: float = field(default_factory=time.perf_counter)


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
    def __init__(self, is_cpu: bool) -> None:
        """The event loop computes only if the device `is_cpu`: a GPU or another rank might hang it."""
        self._is_cpu = is_cpu
        self._loop = asyncio.get_running_loop()
        self._wake = threading.Condition(threading.Lock())
        self._waiting: dict[Hashable, deque[Job]] = {}
        self._online: dict[Hashable, _Batch] = {}
        self._long: deque[_Batch] = deque()
        self._stopping = self._is_idle = False
        self._lone = 0  # calls in a row that found the thread idle
        self._busy_since: float | None = None
        self._patience = self._last_online = 0.0
        self._thread = threading.Thread(target=self._work, name="gausscore-compute", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        since = self._busy_since
        return self._thread.is_alive() and (since is None or time.perf_counter() - since < _STUCK_SECONDS)

    def submit(self, job: Job) -> None:
        """Queue a job, or run a brief one now. Cancelling its future drops it, between slices if it has begun."""
        self._lone = self._lone + 1 if self._is_idle else 0
        if job.is_brief and self._is_cpu and self._is_idle and self._lone % _THREAD_EVERY != 1:
            return _run_here(job)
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

    def _work(self) -> None:
        while self._round():
            pass

    def _gather_crowd(self) -> None:
        """After a crowded batch, let the next one fill for as long as calls keep coming.

        gRPC hands over its backlog one call at a time. Taken as they come, batches stay small,
        and spend the cores and the GIL that the event loop needs to catch up.
        """
        patience, self._patience, before = self._patience, 0.0, -1
        while patience:
            waiting = sum(map(len, list(self._waiting.values())))  # a copy, as the event loop adds keys meanwhile
            if waiting == before or waiting >= _FULL:
                return
            before = waiting
            time.sleep(patience)

    def _round(self) -> bool:
        if not (self._online or self._long):
            self._gather_crowd()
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
            pace.giving_way = time.perf_counter() - self._last_online < _GIVE_WAY_SECONDS
            if not self._step(batch):
                self._long.append(batch)
            if pace.giving_way:  # or a thread woken on this core waits out the system's own, longer, time slice
                with self._wake:
                    self._wake.wait_for(lambda: self._waiting or self._online, _YIELD_SECONDS)
            pace.giving_way = False
        return not self._stopping

    def _form_batch(self, key: Hashable) -> None:
        queue, jobs = self._waiting[key], list[Job]()
        room = max(_BATCH_SLICES, _BATCH_SHARERS * queue[0].slices)
        while queue and len(jobs) < _BATCH_CALLS and queue[0].slices <= room:
            job = queue.popleft()
            if not job.future.cancelled():
                jobs.append(job)
                room -= job.slices
        if not queue:
            del self._waiting[key]
        if jobs:
            self._last_online = jobs[-1].queued
            self._online[key] = _Batch(jobs)

    def _step(self, batch: _Batch) -> bool:
        """Run one slice, and say whether the batch is over."""
        if all(job.future.cancelled() for job in batch.jobs):
            return True
        self._busy_since = time.perf_counter()
        results = batch.advance()
        self._busy_since = None
        if results is None:
            return False
        if not isinstance(results, Exception):
            if len(batch.jobs) >= _CROWD:
                self._patience = min(batch.seconds, SLICE_SECONDS)
            self._loop.call_soon_threadsafe(_deliver, batch, results)
        elif len(batch.jobs) == 1:
            self._loop.call_soon_threadsafe(_deliver, batch, [results])
        else:  # halve it until the call to blame is alone, while the others go on sharing their work
            self._online |= {object(): _Batch(batch.jobs[first::2]) for first in (0, 1)}
        del results  # an error's traceback leads back to this frame: a cycle would keep the model in memory
        return True


def _run_here(job: Job) -> None:
    batch = _Batch([job])
    while (results := batch.advance()) is None:
        pass
    _deliver(batch, [results] if isinstance(results, Exception) else results)
    del results  # as in `Scheduler._step`


def _deliver(batch: _Batch, results: list[Any]) -> None:
    batch.jobs[0].meters.batch.observe(len(batch.jobs))
    for job, result in zip(batch.jobs, results, strict=True):
        job.meters.queue.observe(batch.started - job.queued)
        job.meters.compute.observe(batch.seconds)
        if not job.future.done():
            (job.future.set_exception if isinstance(result, Exception) else job.future.set_result)(result)
