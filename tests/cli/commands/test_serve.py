"""`gausscore serve` as a process: bad settings, signals, probes and its log."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gausscore
from gausscore import Gaussian
from gausscore_server.process import torchrun
from tests import commands, faults
from tests.operating import call, contents, eventually, logged, probe, request_class, table, write_model
from tests.servers import COMMAND, Server

SECRET = "secret-3f9a1c77"


def refusal(*arguments):
    """The one line with which the server declines to start."""
    command = [*COMMAND, "serve", "--port", "0", "--metrics-port", "0", "--device", "cpu", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode > 0
    # A slow machine may first log that it is still starting.
    (line,) = (line for line in ended.stderr.splitlines() if '"level": "info"' not in line)
    return line


def faulty(folder, *arguments):
    return Server(*arguments, command=faults.COMMAND, env={"FAULTS": str(folder)})


@pytest.mark.parametrize("option", ["--port", "--metrics-port", "--health-port"])
def test_a_taken_port_is_one_line_before_any_model_loads(option, tmp_path):
    write_model(tmp_path / "m.safetensors")  # whose loading would be a line of the log
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(tmp_path, option, port)
    assert line == f"error: cannot listen on 127.0.0.1:{port} (--host, {option}): Address already in use"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--host", "0.0.0.0"], "needs credentials"),
        (["--device", "abacus"], "must be auto, cpu"),
        (["--admin-token", "s3cr3t"], "8 or more printable"),
        (["--query-token-file", os.devnull], "is empty"),
        (["--max-models", "0"], "--max-models"),
        (["absent-folder"], "'absent-folder' is not a folder"),
    ],
)
def test_a_bad_setting_is_one_line(arguments, problem):
    line = refusal(*arguments)
    assert problem in line
    assert "s3cr3t" not in line


def test_a_missing_gpu_is_one_line(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert refusal("--device", "cuda").startswith("error: device is 'cuda', but ")


def test_the_version_is_the_packages():
    assert commands.gausscore("--version").out == f"gausscore {metadata.version('gausscore')}\n"


@pytest.mark.parametrize(("grace", "allowed", "warns"), [(27, None, False), (62, None, True), (62, "62", False)])
def test_a_grace_period_that_torchrun_would_cut_short_is_reported(grace, allowed, warns, monkeypatch, caplog):
    from torch.distributed.launcher import LaunchConfig

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    if allowed:
        monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", allowed)
    assert (LaunchConfig(1, 1, 1).shutdown_timeout < grace) == warns
    torchrun.check_shutdown_timeout(grace)
    assert ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=62" in caplog.text) == warns


def test_help_shows_no_token():
    tokens = {"GAUSSCORE_ADMIN_TOKEN": SECRET, "GAUSSCORE_QUERY_TOKEN": SECRET, "COLUMNS": "250"}
    text = subprocess.check_output([*COMMAND, "serve", "--help"], text=True, env=os.environ | tokens)
    assert "GAUSSCORE_ADMIN_TOKEN" in text
    assert SECRET not in text


def test_while_a_model_loads_the_server_is_alive_but_not_ready_and_sigterm_ends_it(tmp_path):
    write_model(tmp_path / "m.safetensors")
    (tmp_path / "load").touch()
    options = ["--port", "0", "--metrics-port", "0", "--device", "cpu", "--log-level", "debug"]
    command, environment = [*faults.COMMAND, "serve", str(tmp_path), *options], os.environ | {"FAULTS": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        try:
            target = next(line["address"] for line in map(json.loads, process.stderr) if "address" in line)
            eventually((tmp_path / "load-held").exists)
            assert (probe(target, "liveness"), probe(target)) == (True, False)
            with grpc.insecure_channel(target) as channel:
                assert call(channel, "ListModels", [b""])[:2] == ("UNAVAILABLE", "the server is still starting")
            process.terminate()
            assert process.wait() == 0
        finally:
            process.kill()


def test_sigterm_turns_unready_and_finishes_running_calls_but_waits_for_no_idle_stream(tmp_path):
    arguments = ["--health-port", 0, "--log-level", "debug", "--grace-seconds", 1000]
    with (
        faulty(tmp_path, *arguments) as server,
        server.client() as client,
        grpc.insecure_channel(server.target) as channel,
        ThreadPoolExecutor(2) as threads,
    ):
        model, probes = client.put_model("m", **contents()), logged(server, "listening")[0]["health_address"]
        asks = [
            lambda: model.top_k(heads=[0], relations=[0], k=3).ids[0],
            lambda: model.evaluate([[0, 0, 1]]).tail.ranks,
        ]
        expected = [ask().tolist() for ask in asks]
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        other = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == next(other).status == health_pb2.HealthCheckResponse.SERVING
        other.cancel()  # which must not silence the first
        with model.stream() as idle:
            idle.score(0, 0, 1)
            (tmp_path / "scan").touch()
            running = [threads.submit(ask) for ask in asks]
            eventually(lambda: server.metric("gausscore_calls_in_progress") == 2)
            server.process.terminate()
            assert [reply.status for reply in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
            assert (probe(probes, "liveness"), probe(probes)) == (True, False)
            (tmp_path / "scan").unlink()
            assert [each.result().tolist() for each in running] == expected
            assert server.process.wait() == 0


def test_sigterm_under_load_loses_no_call_while_another_replica_serves(server, client):
    with Server() as leaving, leaving.client() as direct, ThreadPoolExecutor(8) as threads:
        for each in (client, direct):
            expected = each.put_model("replicated", **contents(2000)).top_k(heads=[0], relations=[0], k=3).ids[0]
        with gausscore.Client(f"ipv4:{leaving.target},{server.target}") as balanced:

            def ask_until_it_has_left(_):
                model = balanced.model("replicated")
                while leaving.process.poll() is None:
                    assert model.top_k(heads=[0], relations=[0], k=3).ids[0].tolist() == expected.tolist()
                return True

            finished = threads.map(ask_until_it_has_left, range(8))
            try:
                eventually(lambda: leaving.metric("gausscore_calls_total", method="TopK") > 100, 200)
            finally:
                assert leaving.stop() == 0
            assert all(finished)
    client.delete_model("replicated")


def test_a_call_that_outlasts_the_grace_period_does_not_keep_the_server(tmp_path):
    with faulty(tmp_path, "--grace-seconds", 0.1) as server, server.client() as client, ThreadPoolExecutor() as threads:
        client.put_model("m", entities=table(2), entity_labels=["a", "b"], similarity="kl")
        (tmp_path / "scan").touch()
        request = request_class("TopK")(model={"name": "m"}, k=1, queries={"items": {"keys": {"strings": ["a"]}}})
        with grpc.insecure_channel(server.target) as channel:  # the Python client would wait for another replica
            running = threads.submit(call, channel, "TopK", [request.SerializeToString()])
            eventually((tmp_path / "scan-held").exists)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait() == 0
            assert running.result()[0] in ("UNAVAILABLE", "CANCELLED")


@pytest.mark.parametrize("fault", ["thread", "device"])
def test_a_dead_compute_thread_or_a_failed_device_fails_the_liveness_probe(fault, tmp_path):
    with faulty(tmp_path) as server, server.client() as client, grpc.insecure_channel(server.target) as channel:
        model = client.put_model("m", **contents())
        assert probe(server.target, "liveness")
        (tmp_path / fault).touch()
        while probe(server.target, "liveness"):  # a call may expire before it meets the fault, so keep calling
            with contextlib.suppress(gausscore.Error):
                model.top_k(heads=[0], relations=[0], k=1, timeout=0.5)
        assert not probe(server.target)
        assert server.metric("gausscore_alive") == server.metric("gausscore_ready") == 0
        assert call(channel, "ListModels", [b""])[:2] == ("UNAVAILABLE", "the server's device has failed")
        assert server.stop() == 0


def test_the_log_is_json_with_request_ids_and_holds_no_value_of_a_caller(tmp_path):
    with faulty(tmp_path, "--log-level", "debug") as server, server.client() as client:
        table = Gaussian(np.full((2, 1), 1234.5), np.ones((2, 1)))
        model = client.put_model("m", entities=table, similarity="kl", entity_labels=[SECRET, "other"])
        with pytest.raises(gausscore.InvalidArgument, match="-4321"):
            client.put_model("m", entities=Gaussian([[0.0]], [[-4321.5]]), similarity="kl")
        with pytest.raises(gausscore.InvalidArgument, match=SECRET):
            model.embeddings(entities=[f"{SECRET}!"])
        (tmp_path / "bug").touch()
        with pytest.raises(gausscore.Internal, match="its log has request") as failure:
            model.top_k(items=[SECRET], k=1)
        with grpc.insecure_channel(server.target) as channel:
            given, odd = (
                call(channel, "GetModel", [b""], metadata=[("x-request-id", each)])[2]["x-request-id"]
                for each in ("job-7.step:3", '"} odd')
            )
    by_request = {line["request_id"]: line for line in logged(server, "call ended")}
    assert given == "job-7.step:3"
    assert odd.isalnum()
    assert by_request[given]["status"] == by_request[odd]["status"] == "NOT_FOUND"
    bug = by_request[str(failure.value).split()[-1]]
    assert (bug["level"], bug["exception"]) == ("error", "ValueError")
    assert "_disturb_a_scan" in bug["traceback"][-1]
    assert not [value for value in (SECRET, "1234.5", "4321.5", "cannot score") if value in "".join(server.log)]


def test_blas_and_torch_get_as_many_threads_as_the_quota_allows():
    script = """
import os, threadpoolctl, uvloop
from gausscore_server.process import serving
uvloop.run = lambda serving: serving.close()
serving.run(serving.Config(), -1, "", 5)
print(os.environ["OMP_NUM_THREADS"], *(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    quota = {"LOKY_MAX_CPU_COUNT": "1"}  # joblib takes the least of this and the control group's quota
    assert set(subprocess.check_output([sys.executable, "-c", script], env=environment | quota).split()) == {b"1"}
