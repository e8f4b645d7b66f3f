"""Calls end with a result or an error while their server starts, stops, dies or falls silent."""

import asyncio
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import gausscore
from gausscore import _async_transport, _connection, _retries
from gausscore_server.rpc import server as server_module
from tests.client.balancer import Balancer
from tests.operating import contents

SCORES = np.tile(np.arange(1024, dtype=np.float32), (2048, 1))  # 8 MiB, with each positive in last place


@pytest.fixture
def patience(monkeypatch):
    """Sets how long calls wait for a server."""
    return lambda seconds: monkeypatch.setattr(_retries, "_PATIENCE_SECONDS", seconds)


@pytest.fixture
def refusing():
    """A server that is healthy, but ends every other call with `status` as soon as it begins."""

    class Refusing(grpc.GenericRpcHandler):
        status, calls = grpc.StatusCode.UNAVAILABLE, 0

        def service(self, details):
            return None if "Health" in details.method else grpc.stream_stream_rpc_method_handler(self.refuse)

        def refuse(self, _, context):
            self.calls += 1
            context.abort(self.status, "not now")

    handler = Refusing()
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    handler.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield handler
    server.stop(None).wait()


CALLS = {
    "small": lambda client, **options: client.models(**options),
    "chunked": lambda client, **options: client.metrics(SCORES, **options),
    "upload": lambda client, **options: client.put_model("model", **contents(100_000), **options),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_waits_for_a_server_that_is_absent_and_then_starting(replicas, connect, kind, patience, monkeypatch):
    patience(0)
    server, pause_after = replicas[0], _retries.Retries.pause_after
    is_listening = False

    def advance(retries, failure, searching):
        """Take the server one step further after each failed attempt."""
        nonlocal is_listening
        if not is_listening:
            is_listening = bool(server.start(held=True))
        elif failure.declined or "unhealthy" in str(failure.error):
            server.release()
        return pause_after(retries, failure, searching)

    monkeypatch.setattr(_retries.Retries, "pause_after", advance)
    connect.wait(CALLS[kind](connect(server.target, wait_for_ready=True)))
    assert server.calls(status="OK") == 1


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_without_a_server_fails_and_the_next_finds_it_back(replicas, connect, kind, patience):
    patience(0)
    server = replicas[0].start()
    client = connect(server.target)
    connect.wait(CALLS[kind](client))
    server.stop()
    with pytest.raises(gausscore.Unavailable, match=server.target):
        connect.wait(CALLS[kind](client))
    server.start()
    patience(60)
    connect.wait(CALLS[kind](client))


def test_waiting_for_a_server_ends_at_the_deadline(replicas, connect):
    with pytest.raises(gausscore.DeadlineExceeded):
        connect.wait(connect(replicas[0].target, wait_for_ready=True).models(timeout=0.1))


def test_a_chunked_call_is_sent_again_whole_when_its_connection_breaks(replicas, connect, monkeypatch, patience):
    patience(60)
    chunks, broken = gausscore.v1.codec.Packer.chunks, []

    def break_once(packer):
        for number, chunk in enumerate(chunks(packer)):
            if number == 4 and not broken:
                broken.append(balancer.drop_connections())
            yield chunk

    monkeypatch.setattr(gausscore.v1.codec.Packer, "chunks", break_once)
    with Balancer([replicas[0].start().port]) as balancer:
        metrics = connect.wait(connect(balancer.target).metrics(SCORES))
    assert broken and (metrics.rows, metrics.mean_rank) == (2048, 1024)


def test_chunked_calls_that_are_refused_midway_are_retried_and_leave_the_process_alive(refusing, connect, patience):
    patience(0)
    client = connect(refusing.target)
    for _ in range(5):
        with pytest.raises(gausscore.Unavailable):
            connect.wait(client.metrics(SCORES))
    assert refusing.calls >= 10


def test_a_change_that_may_have_been_made_is_not_sent_again(refusing, connect):
    client = connect(refusing.target)
    for change in (CALLS["upload"], lambda client: client.delete_model("model")):
        with pytest.raises(gausscore.Unavailable, match="may or may not have been made"):
            connect.wait(change(client))
    assert refusing.calls == 2


def test_a_call_that_an_overloaded_server_cancels_is_tried_only_once_more(refusing, connect, patience):
    patience(60)
    refusing.status = grpc.StatusCode.CANCELLED
    with pytest.raises(gausscore.ResourceExhausted, match="busy"):
        connect.wait(connect(refusing.target).model("model").score(0, 0, 0))
    assert refusing.calls == 2


def test_an_upload_that_is_refused_midway_raises_the_servers_reason(replicas, connect):
    client, large = connect(replicas[0].start().target), contents(500_000)
    for _ in range(10):
        with pytest.raises(gausscore.InvalidArgument, match="name"):
            connect.wait(client.put_model("a/b", **large))


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_to_a_silent_server_ends_at_its_deadline(replicas, connect, kind):
    with Balancer([replicas[0].start().port]) as balancer:
        client = connect(balancer.target)
        connect.wait(CALLS[kind](client))
        balancer.flowing.clear()
        with pytest.raises(gausscore.DeadlineExceeded):
            connect.wait(CALLS[kind](client, timeout=0.1))


def test_calls_behind_a_full_connection_end_at_their_deadlines(replicas, connect, monkeypatch):
    for name in [name for name in _connection._OPTIONS if "timeout" in name]:
        monkeypatch.setitem(_connection._OPTIONS, name, 1_000_000)  # so that the connection outlasts the test
    monkeypatch.setattr(_async_transport, "_STUCK_SECONDS", 0.1)
    # A server that offers a large window lets the client write more than the sockets hold.
    monkeypatch.setitem(server_module._OPTIONS, "grpc.http2.lookahead_bytes", 1 << 26)
    monkeypatch.setitem(server_module._OPTIONS, "grpc.http2.bdp_probe", 0)
    with Balancer([replicas[0].start().port]) as balancer:
        client, ids = connect(balancer.target), np.zeros(40_000, int)
        model = connect.wait(client.put_model("model", **contents()))
        balancer.flowing.clear()
        calls = [lambda **options: model.score(ids, ids, ids, **options)] * 8
        for call in [*calls, model.info, model.read, functools.partial(CALLS["upload"], client)]:
            with pytest.raises(gausscore.DeadlineExceeded):
                connect.wait(call(timeout=0.05))
        connect.wait(client.close())


def test_a_call_without_a_deadline_notices_a_silent_server(replicas, connect, monkeypatch, patience):
    for name in [name for name in _connection._OPTIONS if "keepalive" in name or "ping_timeout" in name]:
        monkeypatch.setitem(_connection._OPTIONS, name, 200)
    monkeypatch.setitem(_connection._OPTIONS, "grpc.min_reconnect_backoff_ms", 200)
    with Balancer([replicas[0].start().port]) as balancer:
        client = connect(balancer.target, timeout=None)
        patience(60)
        connect.wait(client.metrics(SCORES[:1]))
        patience(0)
        balancer.flowing.clear()
        with pytest.raises(gausscore.Unavailable):
            connect.wait(client.metrics(SCORES))


def test_closing_a_client_ends_its_calls_with_an_error_of_ours(replicas):
    async def interrupt(target):
        client = gausscore.AsyncClient(target, timeout=None)
        calls = [asyncio.ensure_future(call(client)) for call in CALLS.values()]
        await asyncio.sleep(0)
        await client.close()
        return await asyncio.gather(*calls, return_exceptions=True)

    with Balancer([replicas[0].start().port]) as balancer, ThreadPoolExecutor(3) as pool:
        balancer.flowing.clear()
        outcomes = asyncio.run(interrupt(balancer.target))
        with gausscore.Client(balancer.target, timeout=None, wait_for_ready=True) as client:
            calls = [pool.submit(call, client) for call in CALLS.values()]
        outcomes += [call.exception() for call in calls]
    assert [type(each) for each in outcomes] == [gausscore.Cancelled] * 6


CANCELLING = """
import asyncio, sys, numpy, gausscore

async def cancel(turns):
    async with gausscore.AsyncClient(sys.argv[1]) as client, client.model("cancelled").stream() as model:
        await model.score(0, 0, 0)
        calls = [model.top_k(heads=0, relations=0), model.evaluate(numpy.zeros((300, 3), int)), model.read()]
        tasks = [asyncio.ensure_future(call) for call in calls]
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

for turns in range(1, 13):
    asyncio.run(cancel(turns))
"""


def test_an_async_client_closed_after_cancelled_calls_leaves_nothing_for_the_next_loop(server, client):
    """It runs in a process of its own, because all the event loops of a process share gRPC's events."""
    client.put_model("cancelled", **contents(3000), temporary=True)
    done = subprocess.run([sys.executable, "-c", CANCELLING, server.target], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_loopback_address_in_any_spelling_takes_a_token_and_no_proxy(replicas, monkeypatch):
    server = replicas[0].start()
    monkeypatch.setenv("http_proxy", f"http://{replicas[1].target}")  # where nothing listens
    monkeypatch.delenv("no_proxy", raising=False)
    for scheme in ("", "ipv4:", "ipv4:///", "dns:///"):
        with gausscore.Client(scheme + server.target, token="secret") as client:
            assert client.models() == []
    with pytest.raises(gausscore.InvalidArgument, match="unencrypted"):
        gausscore.Client(f"ipv4:///{server.target},192.0.2.1:1", token="secret")


def test_importing_the_client_sets_no_fork_hook_and_no_environment_variable():
    script = """
import os, sys
before, register = dict(os.environ), os.register_at_fork
os.register_at_fork = lambda **hooks: print(sys._getframe(1).f_globals["__name__"]) or register(**hooks)
import gausscore
gausscore.Client().model("unused")
assert os.environ == before
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=_without_grpc_settings())
    assert done.returncode == 0, done.stderr
    assert "gausscore" not in done.stdout


def _without_grpc_settings():
    return {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}


def test_ctrl_c_while_grpc_starts_a_call_leaves_a_client_that_works_and_closes(server):
    script = """
import sys, gausscore, grpc._channel
start = grpc._channel._run_channel_spin_thread
def interrupt(_):
    grpc._channel._run_channel_spin_thread = start
    raise KeyboardInterrupt
grpc._channel._run_channel_spin_thread = interrupt
with gausscore.Client(sys.argv[1], timeout=None) as client:
    try:
        client.metrics([[1, 2]])
    except KeyboardInterrupt:
        print(client.metrics([[1, 2]]).mrr)
"""
    assert subprocess.check_output([sys.executable, "-c", script, server.target], text=True, timeout=120) == "0.5\n"
