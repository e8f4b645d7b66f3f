"""A client whose server goes away and comes back at the same address."""

import asyncio
import threading
import time

import numpy as np
import pytest

import gausscore
from gausscore_server import embedded
from tests.operating import contents


@pytest.fixture
def start(tmp_path_factory, monkeypatch):
    """Starts an embedded server, on the same socket every time."""
    folder = tmp_path_factory.mktemp("socket")
    monkeypatch.setattr("tempfile.mkdtemp", lambda prefix: folder.mkdir(exist_ok=True) or str(folder))
    return lambda: embedded(device="cpu")


def test_the_first_upload_and_large_call_after_a_restart_succeed(start):
    scores = np.arange(1 << 20, dtype=np.float32).reshape(4, -1)
    with start() as own:
        client = gausscore.Client(own.target)
        before = client.put_model("restarted", **contents()).version, client.metrics(scores).mean_rank
    for call in (client.models, client.model("other").info):  # which leaves both channels waiting to reconnect
        with pytest.raises((gausscore.Unavailable, gausscore.DeadlineExceeded)):
            call(timeout=0.6)
    with start(), client:
        assert (client.put_model("restarted", **contents()).version, client.metrics(scores).mean_rank) == before


def test_a_query_made_while_the_server_is_away_is_answered_once_it_is_back(start):
    async def ask(target):
        async with gausscore.AsyncClient(target) as client:
            return await client.models(), await client.put_model("late", **contents())

    with start() as own:
        target = own.target
    answers = []
    caller = threading.Thread(target=lambda: answers.extend(asyncio.run(ask(target))))
    caller.start()
    time.sleep(0.2)
    with start() as own:
        caller.join()
        assert answers[0] == []
        assert [info.version for info in own.models()] == [answers[1].version]
