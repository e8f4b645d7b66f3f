import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from gausscore import AsyncClient, Client
from tests.callers import calling, eventually
from tests.graphs import Graph
from tests.servers import Server


def _both(first, second):
    return f"ipv4:{first.target},{second.target}"


def test_queries_balance_over_replicas_while_an_upload_stays_with_one(server, client, strict_server, strict):
    versions = {Graph.random(seed).put(each, "replicated").version for seed, each in enumerate((client, strict))}
    with Client(_both(server, strict_server)) as balanced:
        model = balanced.model("replicated")
        eventually(lambda: {model.score(0, 0, 1).version for _ in range(2)} == versions)
        uploaded = Graph.random(2).put(balanced, "uploaded")
        for handle in (uploaded, balanced.model("uploaded")):
            assert {handle.score(0, 0, 1).version for _ in range(6)} == {uploaded.version}
    assert sum("uploaded" in [info.name for info in each.models()] for each in (client, strict)) == 1


def test_no_query_on_a_stream_fails_when_its_replica_stops(server, client):
    staying, streaming = Graph.random(0).put(client, "replicated").version, threading.Event()

    async def follow(target):
        async with AsyncClient(target) as balanced:
            await Graph.random(1).put(balanced, "replicated")
            async with balanced.model("replicated").stream() as stream:
                while (await stream.score(0, 0, 1)).version != staying:
                    streaming.set()

    with ThreadPoolExecutor(1) as pool, Server() as leaving, Client(_both(leaving, server)) as balanced:
        assert Graph.random(1).put(balanced, "replicated").version != staying  # its handles now go to the first server
        awaiting = pool.submit(asyncio.run, follow(balanced.target))
        with balanced.model("replicated").stream() as stream, calling(*[lambda: stream.score(0, 0, 1)] * 2) as replies:
            eventually(lambda: replies and streaming.is_set())
            assert leaving.stop() == 0
            eventually(lambda: replies[-1].version == staying)
        awaiting.result()
