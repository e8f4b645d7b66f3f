"""Ranks that die, hang or are told to stop, and the ports that they open."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from gausscore.errors import Unavailable
from tests.callers import calling, eventually
from tests.graphs import Graph
from tests.operating import probe
from tests.ports import reserved_port
from tests.shards.ranks import ONE_MACHINE, PRIVATE_STORE, Ranks

GRAPH = Graph.random(entities=6000, dimension=16, known=500)
TRIPLES = GRAPH.triples(40)
PATIENCE = 200  # seconds, after which something is stuck and not just slow


def ask(model):
    best = model.top_k(heads=TRIPLES[:, 0], relations=TRIPLES[:, 1], k=20)
    return np.concatenate([*best.ids, *best.scores, model.evaluate(TRIPLES, timeout=None).both.ranks]).tolist()


@pytest.fixture(scope="module")
def restarting(tmp_path_factory):
    """Two ranks that torchrun restarts on the same port, and that serve GRAPH from a file."""
    arguments = [tmp_path_factory.mktemp("models"), "--port", reserved_port(), "--grace-seconds", 200]
    environment = {**PRIVATE_STORE, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "202"}
    torchrun = [*ONE_MACHINE, "--max-restarts", "1"]
    with Ranks(2, *arguments, torchrun=torchrun, env=environment) as server, server.client() as client:
        GRAPH.put(client)
        yield server


@contextlib.contextmanager
def load(server, client):
    """Calls that go on while the block breaks a rank. Each gets the right answer, or else UNAVAILABLE, kept as None."""
    expected = ask(GRAPH.put(client, "unbroken"))
    with server.client() as ours:

        def attempt():
            try:
                return ask(ours.model("graph"))
            except Unavailable:
                time.sleep(0.1)

        with calling(attempt, attempt, attempt) as results:
            eventually(lambda: any(results), PATIENCE)
            yield results
    assert all(result in (None, expected) for result in results)


def test_a_killed_rank_gives_no_wrong_answer_and_service_resumes(restarting, client):
    with load(restarting, client) as results:
        restarting.signal(1, signal.SIGKILL)
        eventually(lambda: len(restarting.logged("ready")) == 2, PATIENCE)
        so_far = len(results)
        eventually(lambda: any(results[so_far:]), PATIENCE)
    assert probe(restarting.target)


def test_a_hung_rank_gives_no_wrong_answer_and_rank_0_exits(client):
    with Ranks(2, "--rank-timeout-seconds", 8) as server, server.client() as ours:
        GRAPH.put(ours)
        with load(server, client) as results:
            server.signal(1, signal.SIGSTOP)
            try:
                eventually(lambda: None in results and not psutil.pid_exists(server.pids()[0]), PATIENCE)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    server.signal(1, signal.SIGKILL)  # as torchrun would, after half a minute
        assert server.logged("a rank is lost, so this one exits")[0]["rank"] == 0


def test_sigterm_lets_calls_in_progress_finish_on_all_ranks(restarting):
    restarting.metrics_port = restarting.logged("ready")[-1]["metrics_port"]
    with restarting.client(timeout=None) as ours, ThreadPoolExecutor() as pool:
        expected, lines = ours.model("graph").evaluate(TRIPLES).tail.ranks, len(restarting.log)
        eventually(lambda: restarting.metric("gausscore_calls_in_progress") == 0, PATIENCE)
        restarting.signal(1, signal.SIGSTOP)  # which keeps the call in progress until the signal has come
        try:
            report = pool.submit(ours.model("graph").evaluate, TRIPLES)
            eventually(lambda: restarting.metric("gausscore_calls_in_progress") == 1, PATIENCE)
            restarting.process.terminate()
            eventually(lambda: '"stopping"' in "".join(restarting.log[lines:]), PATIENCE)
        finally:
            restarting.signal(1, signal.SIGCONT)
        assert np.array_equal(report.result().tail.ranks, expected)
    assert restarting.process.wait() == 1  # torchrun's status after any signal, as docs/scaling.md says
    assert restarting.logged("stopping")[-1]["calls"] == 1
    assert "a rank is lost" not in "".join(restarting.log[lines:])
    assert not any(map(psutil.pid_exists, restarting.pids().values()))


def test_on_one_machine_every_port_is_on_loopback_and_the_services_are_rank_0s(two):
    ports = {
        name: {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}
        for name, pid in {"torchrun": two.process.pid, **two.pids()}.items()
    }
    assert not ports["torchrun"]
    assert {address.ip.removeprefix("::ffff:") for address in ports[0] | ports[1]} == {"127.0.0.1"}
    assert len(ports[0]) == len(ports[1]) + 3  # gRPC, metrics and the store
