"""Two ranks on two hosts: network namespaces joined by a cable, with a torchrun in each."""

import contextlib
import json
import os
import shutil
import subprocess

import psutil
import pytest

from tests.callers import eventually
from tests.graphs import Graph
from tests.servers import COMMAND
from tests.shards.ranks import TORCHRUN, Ranks

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
CABLE = {"GLOO_SOCKET_IFNAME": "cable"}


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("network namespaces need root and iproute2")
    names = [f"gausscore-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except subprocess.CalledProcessError:
            pytest.skip("this environment may not make network namespaces")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for setting in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {setting}")
        yield names


def node(number):
    where = ["--master-addr", ADDRESSES[0], "--master-port", "29500"]
    return ["--nnodes", "2", "--node-rank", str(number), "--max-restarts", "1", *where]


def test_two_hosts_answer_as_one_process_restart_together_and_notice_a_cut_cable(hosts, client, tmp_path):
    graph, within = Graph.random(entities=5000, labelled=True), [["ip", "netns", "exec", name] for name in hosts]
    expected = graph.put(client, "hosts").top_k(heads=[1500], relations=[1], k=30).ids[0].tolist()
    graph.save(tmp_path / "graph.safetensors")
    options = [tmp_path, "--device", "cpu", "--port", "50051", "--rank-timeout-seconds", "4"]

    def predict():
        query = ["graph", "--server", "127.0.0.1:50051", "--head", "é 1500", "--relation", "r1", "-k", "30", "--json"]
        printed = subprocess.check_output([*within[0], *COMMAND, "predict", *query])
        return [answer["id"] for answer in json.loads(printed)["answers"]]

    second = [*within[1], *TORCHRUN, *node(1), "--no-python", *COMMAND, "serve", *options]
    with subprocess.Popen(second, env=os.environ | CABLE, stderr=subprocess.DEVNULL) as follower:
        try:
            with Ranks(1, *options, torchrun=node(0), env=CABLE, within=within[0]) as leader:
                assert predict() == expected

                psutil.Process(follower.pid).children()[0].kill()
                eventually(lambda: len(leader.logged("ready")) == 2, 120)
                assert predict() == expected

                ip(f"-n {hosts[1]} link set cable down")  # nothing is closed, and no call is there to notice
                eventually(lambda: len(leader.logged("a rank is lost, so this one exits")) == 2)
                assert leader.process.wait(30) == 1
        finally:
            ip(f"-n {hosts[1]} link set cable up")
            follower.terminate()
