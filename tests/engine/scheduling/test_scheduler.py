import asyncio
import contextlib
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from gausscore import AsyncClient, DeadlineExceeded, Gaussian, InvalidArgument, ResourceExhausted
from gausscore_server import embedded
from gausscore_server.engine.scheduling.scheduler import Job, Scheduler
from gausscore_server.kernels.cpu import cores
from tests import oracle
from tests.callers import eventually
from tests.engine.conftest import before_lookups
from tests.graphs import Graph

GRAPH = Graph.random(entities=50, known=300, twins=5, labelled=True)
WILD = Gaussian(np.full(5, 1e30), 1.0)  # passes every check but the one that runs in its batch


def _varied_calls(count):
    """Calls of all kinds, of which every seventh is bad."""
    random, calls = np.random.default_rng(0), []
    for i in range(count):
        size = int(random.integers(4))
        heads, lists = random.integers(50, size=size), [random.integers(50, size=i % 9) for _ in range(size)]
        asked = {"heads": oracle.rows(GRAPH.entities, heads) if i % 2 else heads, "relations": i % 3}
        if i % 7 == 0:
            asked["heads"], lists = WILD if i % 2 else [50], [1]
        searches = [{}, {"exclude": lists}, {"exclude": [1, 2]}, {"candidates": lists}, {"candidates": range(i % 20)}]
        calls += [
            lambda model, asked=asked, i=i: model.score(**asked, tails=[[i % 50], [7]]),
            lambda model, asked=asked, lists=lists: model.score_candidates(**asked, candidates=lists),
            lambda model, asked=asked, i=i, own=searches[i % 5]: model.top_k(**asked, k=1 + i % 11, **own),
        ]
    return calls


def _plain(result):
    if isinstance(result, Exception):
        return type(result), str(result)
    parts = (result.ids, result.scores, result.labels) if hasattr(result, "ids") else (result,)
    return [[row.tolist() for row in part] for part in parts]


def _alone(call, model):
    try:
        return call(model)
    except InvalidArgument as error:
        return error


async def _probe(client):
    """A round trip on the calls' own connection, which the server answers without its compute thread."""
    for _ in range(3):
        await client.model("graph").info()


@contextlib.asynccontextmanager
async def _held_up(client, gate):
    """An asyncio handle on a server whose compute thread is busy with one call until the block ends."""
    async with AsyncClient(client.target) as other:
        gate.shut()
        first = asyncio.ensure_future(other.model("graph").score(0, 0, 0))
        await asyncio.to_thread(gate.reached.wait)
        try:
            yield other
            await _probe(other)
        finally:
            gate.open.set()
            await first


@pytest.mark.parametrize("with_bad", [False, True])
def test_each_caller_in_a_batch_gets_what_it_would_get_alone(inside, gate, with_bad):
    calls = [call for i, call in enumerate(_varied_calls(40)) if with_bad or i // 3 % 7]
    model = GRAPH.put(inside)
    alone = [_plain(_alone(call, model)) for call in calls]

    async def together():
        async with AsyncClient(inside.target) as other, other.model("graph").stream() as handle:
            async with _held_up(inside, gate):
                waiting = asyncio.gather(*(call(handle) for call in calls), return_exceptions=True)
                with pytest.raises(InvalidArgument):  # refused in its turn, so all before it are queued
                    await asyncio.ensure_future(handle.score(-1, 0, 0))
            return await waiting

    assert list(map(_plain, asyncio.run(together()))) == alone
    assert sum(isinstance(each, tuple) for each in alone) == 18 * with_bad
    assert with_bad or len(gate.passed) < 20  # two lookups a batch


@pytest.fixture
def lookups(monkeypatch):
    """For each lookup of entities, a slow one: whether the compute thread made it, and for how many queries."""
    made = []

    def noted(table, ids):
        if table.shape[0] == 50:
            made.append((threading.current_thread().name == "gausscore-compute", len(ids)))
            time.sleep(0.005)

    before_lookups(monkeypatch, noted)
    return made


def test_a_lone_callers_brief_calls_mostly_skip_the_compute_thread_and_its_long_ones_never(inside, lookups):
    model = GRAPH.put(inside)
    lookups.clear()
    for head in range(40):
        GRAPH.check(model.score(head, 0, 2), head, 0, 2)
    with pytest.raises(InvalidArgument, match="no finite kl score"):
        model.score(WILD, 0, 2)
    assert 2 <= sum(on_thread for on_thread, _ in lookups) < 20
    lookups.clear()
    for _ in range(3):
        model.evaluate([[0, 0, 1]])
        model.score(np.zeros(30_000, int), 0, 2)
        model.top_k(heads=0, relations=0, exclude=[np.zeros(65_000, int)])
    assert all(on_thread for on_thread, _ in lookups)


def test_many_calls_that_follow_a_lone_caller_are_batched(inside, lookups):
    model = GRAPH.put(inside)

    async def many():
        async with AsyncClient(inside.target) as other:
            await asyncio.gather(*(other.model("graph").score(head % 50, 0, 2) for head in range(100)))

    for head in range(4):
        model.score(head, 0, 2)
    lookups.clear()
    asyncio.run(many())
    assert sum(size for _, size in lookups) == 100
    assert max(size for _, size in lookups) > 1


def test_cancelled_and_expired_calls_are_never_computed(inside, gate):
    GRAPH.put(inside)

    async def abandon():
        async with _held_up(inside, gate) as other, other.model("graph").stream() as stream:
            model = other.model("graph")
            cancelled = asyncio.ensure_future(model.score(11, 0, 0))
            late = [model.score(12, 0, 0, timeout=0.2), model.evaluate([[13, 0, 13]], timeout=0.2)]
            outcomes = await asyncio.gather(*late, stream.score(14, 0, 0, timeout=0.1), return_exceptions=True)
            assert all(isinstance(each, DeadlineExceeded) for each in outcomes)
            cancelled.cancel()
            await asyncio.sleep(0.2)

    asyncio.run(abandon())
    inside.model("graph").score(15, 0, 0)
    assert [ids for rows, ids in gate.passed if rows == 50] == [[0], [15]]


@pytest.mark.parametrize("key", [None, "online"], ids=["long", "online"])
def test_a_cancelled_call_ends_only_once_the_compute_thread_has_dropped_its_job(key):
    entered, may_go_on, events = threading.Event(), threading.Event(), []

    def endless(_):
        try:
            while True:
                entered.set()
                may_go_on.wait(30)
                yield
        finally:
            events.append("dropped")

    async def cancel():
        scheduler = Scheduler(is_host=True)
        running = asyncio.ensure_future(scheduler.run(Job(endless, None, key, 1, False, Mock())))
        running.add_done_callback(lambda _: events.append("ended"))
        await asyncio.to_thread(entered.wait)
        queued = asyncio.ensure_future(scheduler.run(Job(endless, None, "queued", 1, False, Mock())))
        await asyncio.sleep(0)
        running.cancel()
        queued.cancel()
        await asyncio.wait([queued])  # a job that has not begun is dropped at once
        assert not events
        may_go_on.set()
        await asyncio.wait([running])
        scheduler.stop()
        assert running.cancelled()

    asyncio.run(cancel())
    assert events == ["dropped", "ended"]


@pytest.mark.parametrize(
    ("limit", "value", "call"),
    [
        ("max_queue_calls", 4, lambda model: model.score(1, 0, 2)),
        ("max_queue_seconds", 1e-9, lambda model: model.top_k(heads=1, relations=0)),
        ("max_queue_bytes", 100_000, lambda model: model.score(np.zeros((100, 1), int), 0, np.zeros(100, int))),
        ("max_long_jobs", 2, lambda model: model.evaluate([[0, 0, 1]])),
    ],
)
def test_a_full_queue_refuses_at_once_and_then_recovers(gate, limit, value, call):
    async def overload(client):
        async with AsyncClient(client.target) as other:
            gate.shut()
            waiting = [asyncio.ensure_future(call(other.model("graph"))) for _ in range(8)]
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)  # a refusal needs no compute thread
            gate.open.set()
            return await asyncio.gather(*waiting, return_exceptions=True)

    with embedded(device="cpu", **{limit: value}) as client:
        model = GRAPH.put(client)
        refusals = [each for each in asyncio.run(overload(client)) if isinstance(each, Exception)]
        assert 0 < len(refusals) < 8
        assert all(isinstance(each, ResourceExhausted) and limit.replace("_", "-") in str(each) for each in refusals)
        for _ in range(8):
            assert call(model).version == model.version


def test_online_calls_get_in_during_a_long_evaluation_which_finishes(server, client):
    graph = Graph.random(entities=30_000, dimension=64)
    model, test = graph.put(client), graph.triples(1500 * cores.count())
    expected, answered = model.top_k(heads=1, relations=0).ids[0], 0

    def pairs():
        return server.metric("gausscore_pairs_scored_total", method="Evaluate")

    before = pairs()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(model.evaluate, test, side="tail", filtered=False)
        while not running.done():
            assert np.array_equal(model.top_k(heads=1, relations=0).ids[0], expected)
            answered += 1
    assert answered >= 5
    assert pairs() - before == len(test) * 30_000
    scores = model.score(test[:3, :1], test[:3, 1:2], range(30_000))
    ranks = (scores >= np.take_along_axis(scores, test[:3, 2:], 1)).sum(1)
    assert np.array_equal(running.result().tail.pessimistic_ranks[:3], ranks)


def test_an_evaluation_stops_when_its_caller_does(server, client):
    graph = Graph.random(entities=30_000, dimension=64)
    before = server.metric("gausscore_pairs_scored_total", method="Evaluate")

    def interrupt(done, _):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        graph.put(client).evaluate(graph.triples(400_000), on_progress=interrupt)
    eventually(lambda: not server.metric("gausscore_calls_in_progress"))
    scored = server.metric("gausscore_pairs_scored_total", method="Evaluate")
    for _ in range(30):  # each would give the evaluation a turn
        client.model("graph").score(0, 0, 0)
    assert server.metric("gausscore_pairs_scored_total", method="Evaluate") - scored < 1000 * 30_000
    assert scored - before < 400_000 * 30_000


def test_running_out_of_memory_fails_only_that_call_or_load(server, client):
    model, zeros = GRAPH.put(client), np.zeros(20_000, int)
    huge = Gaussian(np.broadcast_to(np.float32(0), (1 << 21, 128)), 1.0)
    pid, limits = server.process.pid, resource.prlimit(server.process.pid, resource.RLIMIT_AS)
    resource.prlimit(pid, resource.RLIMIT_AS, (psutil.Process(pid).memory_info().vms + 600_000_000, limits[1]))
    try:
        with pytest.raises(ResourceExhausted, match="out of memory"):
            model.score(zeros[:, None], 0, zeros)
        with pytest.raises(ResourceExhausted, match=r"memory|free"):
            client.put_model("graph", entities=huge, similarity="kl")
        GRAPH.check(model.score(1, 0, 2), 1, 0, 2)
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, limits)
