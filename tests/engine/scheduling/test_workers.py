"""The worker threads: what cancelling does, and which work waits for which."""

import asyncio
import contextlib
import itertools
import threading

import pytest

from gausscore_server.engine.scheduling.workers import Lane, Workers


@pytest.fixture
def workers():
    workers = Workers()
    yield workers
    workers.stop()


def test_a_cancelled_task_keeps_what_it_holds_until_its_work_has_stopped(workers):
    began, may_end, events = threading.Event(), threading.Event(), []

    def work():
        began.set()
        may_end.wait()
        events.append("work ended")

    async def call():
        try:
            await workers.run(work, Lane.LONG)
        finally:
            events.append("released")

    async def cancel_twice():
        task = asyncio.create_task(call())
        await asyncio.to_thread(began.wait)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.01)
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel_twice())
    assert events == ["work ended", "released"]


def test_endless_steps_let_other_work_through_and_stop_when_cancelled(workers):
    closed = []

    def endless():
        try:
            yield from itertools.repeat(None)
        finally:
            closed.append(True)

    async def crowd():
        tasks = [asyncio.create_task(workers.run_steps(endless(), Lane.LONG)) for _ in range(8)]
        await asyncio.sleep(0)
        assert await workers.run(lambda: "through", Lane.LONG) == "through"
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    asyncio.run(crowd())
    assert len(closed) == 8


def test_short_work_does_not_wait_for_long_work(workers):
    may_end = threading.Event()

    async def crowd():
        blocked = [asyncio.create_task(workers.run(may_end.wait, lane)) for lane in (Lane.LONG, Lane.STORE) * 20]
        await asyncio.sleep(0)
        await workers.run(may_end.set, Lane.SHORT)
        return await asyncio.gather(*blocked)

    assert all(asyncio.run(crowd()))
