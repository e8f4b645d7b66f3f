"""A process that runs the cases through one kind of client, and needs only the client's own dependencies.

    python -m tests.soak.caller Client|AsyncClient SEED VERSIONS_FOLDER TARGET...

It goes on until its standard input closes, which says that the faults are over. Then it runs every case once more,
and no call may fail for want of a server. It prints a line when it starts, and at the end what the servers
acknowledged, as JSON. A wrong answer ends it at once.
"""

import asyncio
import collections
import contextlib
import faulthandler
import itertools
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

import gausscore
from tests.soak import tables
from tests.soak.cases import CASES

TIMEOUTS = (0.05, 0.5, 2.0, 2.0, 5.0, math.inf)
LATE_SECONDS = 5.0  # past its deadline, which allows for a busy machine
OUTAGES = (gausscore.Unavailable, gausscore.DeadlineExceeded, gausscore.Cancelled, gausscore.ResourceExhausted)


class Worker:
    """One thread or task. It is a coroutine with either client; with the blocking one, it has its own event loop."""

    def __init__(self, client, number, seed, versions):
        self.client, self.published = client, client.model("published")
        self.random = np.random.default_rng([seed, number])
        self.unwritten_rows = itertools.cycle(
            range(number * tables.ROWS_PER_WORKER, (number + 1) * tables.ROWS_PER_WORKER)
        )
        self.updated, self.kept, self.deleted = [], {}, []
        self.outcomes, self.latest = collections.Counter(), 0.0
        self._names, self._versions = (f"put-{number}-{count}" for count in itertools.count()), versions
        self._is_calm = False

    async def run(self, calm):
        runs = list(itertools.product(CASES.values(), (False, True)))
        while not calm.is_set():
            function, chunked = runs[self.random.integers(len(runs))]
            with contextlib.suppress(*OUTAGES):
                await function(self, chunked)
            await asyncio.sleep(0.01)

    async def run_each_case(self):
        self._is_calm = True
        for function, chunked in itertools.product(CASES.values(), (False, True)):
            await function(self, chunked)

    async def call(self, method, *arguments, **options):
        """Call a method of a client or a handle with a random deadline, which it must meet."""
        timeout, start = 120 if self._is_calm else self.random.choice(TIMEOUTS), time.monotonic()
        try:
            result = method(*arguments, **options, timeout=timeout)
            result = await result if asyncio.iscoroutine(result) else result
            self.outcomes["ok"] += 1
            return result
        except gausscore.Error as error:
            self.outcomes[type(error).__name__] += 1
            raise
        finally:
            self.latest = max(self.latest, time.monotonic() - start - timeout)
            assert self.latest < LATE_SECONDS, f"{method.__name__} ended {self.latest:.1f} s after its deadline"

    @contextlib.asynccontextmanager
    async def stream(self):
        async with contextlib.AsyncExitStack() as stack:
            stream = self.published.stream()
            is_blocking = isinstance(self.client, gausscore.Client)
            yield stack.enter_context(stream) if is_blocking else await stack.enter_async_context(stream)

    def new_name(self):
        return next(self._names)

    def tables(self, version):
        """The entities and the relations of a version of the published model."""
        return tables.published(int((self._versions / version).read_text()))

    def scores(self, version, *triples):
        entities, relations = self.tables(version)
        return tables.triple_scores(*map(tables.rows, (entities, relations, entities), triples))


def main(kind, seed, versions, *targets):
    faulthandler.register(signal.SIGUSR1)
    is_blocking, count = kind == "Client", tables.WORKERS // 2
    clients = [getattr(gausscore, kind)(target) for target in targets]
    numbers = range(count) if is_blocking else range(count, 2 * count)
    workers = [Worker(clients[each % len(clients)], each, int(seed), Path(versions)) for each in numbers]
    calm = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), calm.set()), daemon=True).start()

    async def work():
        with ThreadPoolExecutor(count) as pool:
            runs = [_or_exit(worker.run(calm)) for worker in workers]
            loop = asyncio.get_running_loop()
            await asyncio.gather(
                *(loop.run_in_executor(pool, asyncio.run, run) if is_blocking else run for run in runs)
            )
        await _or_exit(workers[0].run_each_case())
        for client in clients:
            await (asyncio.to_thread(client.close) if is_blocking else client.close())

    print("started", flush=True)
    asyncio.run(work())
    summary = {
        "grpcio": grpc.__version__,
        "outcomes": sum((worker.outcomes for worker in workers), collections.Counter()),
        "latest": max(worker.latest for worker in workers),
        "updated": [row for worker in workers for row in worker.updated],
        "kept": {name: version for worker in workers for name, version in worker.kept.items()},
        "deleted": [name for worker in workers for name in worker.deleted],
    }
    print(json.dumps(summary))


async def _or_exit(run):
    try:
        await run
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
