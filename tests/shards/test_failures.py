"""Ranks that die, hang or are told to stop, and the ports that they open."""

import contextlib
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from gausscore.errors import Unavailable
from tests.callers import calling, eventually
from tests.graphs import Graph
from tests.operating import probe
from tests.shards.ranks import ONE_MACHINE, Ranks

GRAPH = Graph.random(entities=6000, dimension=16, known=500)
TRIPLES = GRAPH.triples(40)


def ask(model):
    best = model.top_k(heads=TRIPLES[:, 0], relations=TRIPLES[:, 1], k=20)
    return np.concatenate([*best.ids, *best.scores, model.evaluate(TRIPLES, timeout=60).both.ranks]).tolist()


def is_ready(server):
    with contextlib.suppress(grpc.RpcError):
        return probe(server.target)


@pytest.fixture(scope="module")
def restarting(tmp_path_factory):
    """Two ranks that torchrun restarts on the same port, and that serve GRAPH from a file."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [tmp_path_factory.mktemp("models"), "--port", port, "--rank-timeout-seconds", 4]
    with Ranks(2, *arguments, torchrun=[*ONE_MACHINE, "--max-restarts", "2"]) as server, server.client() as client:
        GRAPH.put(client)
        yield server


@contextlib.contextmanager
def outage(server, client):
    """Load, under which the block breaks a rank. Each answer must be right or UNAVAILABLE, and service must resume."""
    expected, starts, refused = ask(GRAPH.put(client, "unbroken")), len(server.logged("ready")), threading.Event()
    with server.client() as ours:

        def attempt():
            try:
                return ask(ours.model("graph"))
            except Unavailable:
                refused.set()
                threading.Event().wait(0.1)

        with calling(attempt, attempt, attempt) as results:
            eventually(lambda: len(results) > 5)
            yield refused
            eventually(lambda: len(server.logged("ready")) > starts, 120)
            so_far = len(results)
            eventually(lambda: any(results[so_far:]))
    assert all(result in (None, expected) for result in results)
    assert is_ready(server)


def test_a_killed_rank_gives_no_wrong_answer_and_service_resumes(restarting, client):
    with outage(restarting, client) as refused:
        restarting.signal(1, signal.SIGKILL)
        eventually(lambda: not is_ready(restarting))
        assert refused.wait(30)


def test_a_hung_rank_gives_no_wrong_answer_and_service_resumes(restarting, client):
    with outage(restarting, client) as refused:
        leader = restarting.pids()[0]
        restarting.signal(1, signal.SIGSTOP)
        try:
            eventually(lambda: is_ready(restarting) is False)  # said by rank 0, which is still there
            assert refused.wait(30)
            eventually(lambda: not psutil.pid_exists(leader))
        finally:
            restarting.signal(1, signal.SIGKILL)  # as torchrun would, after half a minute


def test_sigterm_lets_calls_in_progress_finish_on_all_ranks(restarting):
    triples, begun = np.tile(TRIPLES, (400, 1)), threading.Event()
    with restarting.client() as ours, ThreadPoolExecutor() as pool:
        expected, losses = ours.model("graph").evaluate(TRIPLES).tail.ranks, len(restarting.log)
        report = pool.submit(ours.model("graph").evaluate, triples, on_progress=lambda *_: begun.set())
        assert begun.wait(30)
        restarting.stop()
        assert np.array_equal(report.result().tail.ranks, np.tile(expected, 400))
    assert restarting.logged("stopping")[-1]["calls"] == 1
    assert "a rank is lost" not in "".join(restarting.log[losses:])
    assert not any(map(psutil.pid_exists, restarting.pids().values()))


def test_on_one_machine_every_port_is_on_loopback_and_the_services_are_rank_0s(two):
    ports = {
        name: {each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN}
        for name, pid in {"torchrun": two.process.pid, **two.pids()}.items()
    }
    assert not ports["torchrun"]
    assert {address.ip.removeprefix("::ffff:") for address in ports[0] | ports[1]} == {"127.0.0.1"}
    assert len(ports[0]) == len(ports[1]) + 3  # gRPC, metrics and the store
