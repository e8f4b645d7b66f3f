import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from gausscore import AsyncClient, Gaussian, InvalidArgument, NotFound
from gausscore_server import embedded
from tests.callers import eventually
from tests.graphs import Graph

GRAPH = Graph.random(entities=40, known=30, labelled=True)
MANY = np.arange(300_000) % 40


def test_threads_share_a_stream_and_each_gets_its_own_answer(server, client):
    model = GRAPH.put(client)
    before = server.metric("gausscore_calls_total", method="Stream")
    with model.stream() as stream, ThreadPoolExecutor(8) as pool:
        scores = list(pool.map(lambda head: stream.score(head, 0, range(40)), range(40)))
        with pytest.raises(InvalidArgument, match=r"tails\[1\] is 40") as caught:
            stream.score(0, 0, [0, 40])
        assert (caught.value.field, caught.value.index) == ("tails", (1,))
        assert list(stream.top_k(heads=0, relations=0).ids[0]) == list(model.top_k(heads=0, relations=0).ids[0])
        assert server.metric("gausscore_calls_total", method="Stream") <= before + 1
        assert np.array_equal(stream.score(0, 0, MANY), scores[0][MANY])
    GRAPH.check(np.array(scores), np.arange(40)[:, None], 0, np.arange(40))


def test_the_asyncio_client_gives_what_the_blocking_one_does(server, client):
    blocking, test = GRAPH.put(client), GRAPH.triples(9)

    async def use():
        async with AsyncClient(server.target) as other:
            model = await GRAPH.put(other, "awaited")
            assert model.version == (await (await other.model("awaited")).info()).version == blocking.version
            assert np.array_equal(await model.score(MANY, 0, MANY), blocking.score(MANY, 0, MANY))
            assert (await model.evaluate(test)).both == blocking.evaluate(test).both
            assert np.array_equal((await model.hard_negatives(test)).ids, blocking.hard_negatives(test).ids)
            assert (await model.read()).entity_labels == GRAPH.entity_labels
            async with model.stream() as stream:  # more calls at once than the server reads ahead
                scores = await asyncio.gather(*(stream.score(i % 40, 1, 2) for i in range(600)))
            assert np.array_equal(scores, blocking.score(MANY[:600], 1, 2))
            assert (await model.update(known=test)).version == blocking.update(known=test).version
            await other.delete_model("awaited")
            with pytest.raises(NotFound):
                await other.model("awaited")

    asyncio.run(use())


def test_calls_that_share_a_message_each_get_their_own_answer_or_error(server, client):
    table = Gaussian(np.arange(50.0)[:, None], 1.0)
    client.put_model("bundled", entities=table, similarity="wasserstein")

    async def ask():
        async with AsyncClient(server.target) as awaited, awaited.model("bundled").stream() as model:
            calls = [model.top_k(items=[item % 51], k=1 + item % 3) for item in range(600)]
            return await asyncio.gather(*calls, return_exceptions=True)

    for item, outcome in enumerate(asyncio.run(ask())):
        if item % 51 == 50:
            assert isinstance(outcome, InvalidArgument)
        else:
            assert (outcome.ids[0][0], len(outcome.ids[0])) == (item % 51, 1 + item % 3)


def test_a_call_is_not_refused_for_the_size_of_those_that_share_its_message():
    async def ask(target):
        async with AsyncClient(target) as awaited, awaited.model("graph").stream() as model:
            calls = [model.score(0, 0, MANY[:count]) for count in (1, 2000, 1000)]
            return await asyncio.gather(*calls, return_exceptions=True)

    with embedded(device="cpu", max_request_bytes=10_000) as client:
        GRAPH.put(client)
        small, large, medium = asyncio.run(ask(client.target))
    GRAPH.check(small, 0, 0, MANY[:1])
    GRAPH.check(medium, 0, 0, MANY[:1000])
    assert isinstance(large, InvalidArgument) and "max-request-bytes" in str(large)


def test_a_call_awaited_after_its_stream_has_closed_opens_no_other(server, client):
    GRAPH.put(client)

    async def ask():
        async with AsyncClient(server.target) as awaited:
            async with awaited.model("graph").stream() as model:
                late = model.score(0, 0, [1])
            GRAPH.check(await late, 0, 0, [1])
            assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(ask())


def test_a_client_used_from_one_event_loop_after_another_keeps_one_connection(server):
    def connections():
        port = int(server.target.rpartition(":")[2])
        return sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections())

    awaited, before = AsyncClient(server.target), connections()
    for _ in range(8):
        asyncio.run(awaited.models())
    gc.collect()
    eventually(lambda: connections() <= before + 1, seconds=10)
