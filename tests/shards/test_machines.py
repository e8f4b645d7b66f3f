"""Two ranks on two hosts: network namespaces joined by a cable, with a torchrun in each."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from gausscore_server.models.file import save_model
from gausscore_server.models.model import Settings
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
            pytest.skip("this sandbox may not make network namespaces")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for setting in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {setting}")
        yield names


def node(number):
    return ["--nnodes", "2", "--node-rank", str(number), "--master-addr", ADDRESSES[0], "--master-port", "29500"]


def test_ranks_on_two_hosts_answer_as_one_process_until_the_cable_is_cut(hosts, client, tmp_path):
    graph, within = Graph.random(entities=5000, labelled=True), [["ip", "netns", "exec", name] for name in hosts]
    expected = graph.put(client, "hosts").top_k(heads=[1500], relations=[1], k=30)
    tensors = {
        f"{noun}_{part}": getattr(table, part)
        for noun, table in (("entity", graph.entities), ("relation", graph.relations))
        for part in ("mean", "variance")
    }
    save_model(tmp_path / "graph.safetensors", Settings("kl"), tensors, graph.entity_labels, graph.relation_labels)
    serve = [*COMMAND, "serve", "--device", "cpu", "--rank-timeout-seconds", "4"]
    second = [*within[1], *TORCHRUN, *node(1), "--no-python", *serve]
    with subprocess.Popen(second, env=os.environ | CABLE, stderr=subprocess.DEVNULL) as follower:
        try:
            with Ranks(1, tmp_path, *serve[-2:], torchrun=node(0), env=CABLE, within=within[0]) as leader:
                query = ["--server", leader.target, "--head", "é 1500", "--relation", "r1", "-k", "30", "--json"]
                printed = json.loads(subprocess.check_output([*within[0], *COMMAND, "predict", "graph", *query]))
                assert [answer["id"] for answer in printed["answers"]] == expected.ids[0].tolist()

                ip(f"-n {hosts[1]} link set cable down")  # nothing is closed, and no call is there to notice
                eventually(lambda: leader.logged("a rank is lost, so this one exits"))
                assert leader.process.wait(30) == 1
        finally:
            ip(f"-n {hosts[1]} link set cable up")
            follower.terminate()
