"""A client of several replicas, by their addresses or behind a TCP balancer, reads what it has written."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import gausscore
from gausscore import Gaussian, _leases, _retries
from gausscore._calls import Call
from gausscore.v1 import model_service_pb2
from gausscore.v1.methods import METHODS
from tests.callers import eventually
from tests.client.balancer import Balancer
from tests.operating import contents

ROW = ([0], Gaussian(np.ones((1, 4), np.float32), 1.0))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(_retries, "_PATIENCE_SECONDS", 60)


@pytest.fixture
def balancer(replicas):
    with Balancer([replica.port for replica in replicas]) as running:
        yield running


@pytest.fixture(params=["addresses", "balancer"])
def target(request, replicas, balancer):
    return balancer.target if request.param == "balancer" else f"ipv4:{replicas[0].target},{replicas[1].target}"


def start_with_model(*replicas):
    for replica in replicas:
        with replica.start().client() as client:
            client.put_model("model", **contents())


def test_every_handle_reads_the_clients_own_changes(replicas, balancer, target, connect):
    start_with_model(*replicas)
    client, wait = connect(target), connect.wait
    older = client.model("model")
    wait(older.info())
    for change in (lambda: older.update(entities=ROW), lambda: client.put_model("model", **contents(seed=5))):
        version = wait(change()).version
        for _ in range(3):
            copies = pickle.loads(pickle.dumps(older)), copy.deepcopy(client).model("model")
            assert {wait(each.score(0, 0, 1)).version for each in (older, client.model("model"), *copies)} == {version}
            for each in copies:
                wait(each._transport.close())
            balancer.drop_connections()
        wait(older.info())  # a change is not sent twice, so it must not be the call that finds its connection gone
    wait(client.delete_model("model"))
    for _ in range(3):
        with pytest.raises(gausscore.NotFound):
            wait(older.info())


def test_a_change_that_reaches_the_wrong_replica_is_sent_on_to_the_right_one(replicas, balancer, connect):
    start_with_model(*replicas)
    client = connect(balancer.target)
    connect.wait(client.model("model").update(entities=ROW))
    other = copy.deepcopy(client)  # its first connection leads to the second replica
    connect.wait(other.put_model("large", **contents(100_000)))
    connect.wait(other.close())
    assert replicas[1].calls(method="PutModel", status="UNAVAILABLE") == 1
    assert [each.calls(method="PutModel", status="OK") for each in replicas] == [2, 1]


def test_an_open_stream_reads_the_clients_own_changes(replicas, target):
    start_with_model(*replicas)
    for _ in range(2):  # with several addresses, a stream starts on either
        with gausscore.Client(target) as client, client.model("model").stream() as stream:
            stream.score(0, 0, 1)
            version = client.put_model("model", **contents(seed=int(replicas[0].calls()))).version
            assert {stream.score(0, 0, 1).version for _ in range(3)} == {version}


def test_a_copy_finds_the_second_address_if_the_write_went_there(replicas):
    start_with_model(replicas[1])
    with gausscore.Client(f"ipv4:{replicas[0].target},{replicas[1].target}") as client:
        version = client.model("model").update(entities=ROW).version
        start_with_model(replicas[0])
        with pickle.loads(pickle.dumps(client)) as other:
            assert other.model("model").info().version == version


def test_a_forked_child_reads_its_parents_changes(server, replicas):
    ports = [int(server.target.rpartition(":")[2]), replicas[0].start().port]
    with Balancer(ports) as balancer:
        script = f"""
import os, gausscore, numpy as np
client = gausscore.Client({balancer.target!r})
client.put_model("forked", entities=gausscore.Gaussian(np.ones((2, 2)), 1), similarity="kl", temporary=True)
if not os.fork():
    os._exit(client.model("forked").info().entities)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
        assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "2\n"


def test_another_replica_answers_while_the_written_one_is_away_and_no_longer(replicas, target):
    start_with_model(*replicas)
    with gausscore.Client(target) as client:
        model = client.model("model")
        old, new = model.info().version, model.update(entities=ROW)
        (written,) = (each for each in replicas if each.calls(method="UpdateModel"))
        saved = vars(new.read())
        written.stop()
        assert model.info().version == old
        with written.start().client() as direct:
            direct.put_model("model", **saved)
        eventually(lambda: model.info().version == new.version)


def test_a_replica_that_is_starting_gets_no_calls(replicas, target, connect):
    replicas[0].start(held=True)
    start_with_model(replicas[1])
    client = connect(target)
    for _ in range(6):
        connect.wait(client.model("model").score(0, 0, 1))
    connect.wait(client.put_model("other", **contents()))
    assert replicas[0].calls() == 0


def test_leases_are_renewed_on_the_replica_that_holds_the_model(replicas, balancer, connect, monkeypatch):
    monkeypatch.setattr(_leases, "_RENEWALS", 3000)
    for replica in replicas:
        replica.start()
    connect.wait(connect(balancer.target).put_model("model", **contents(), temporary=True))
    for _ in range(3):
        renewals = replicas[0].calls(method="GetModel", status="OK")
        eventually(lambda renewals=renewals: replicas[0].calls(method="GetModel", status="OK") > renewals + 1)
        balancer.drop_connections()
    assert replicas[1].calls(status="NOT_FOUND") == 0


def test_any_call_can_renew_a_lease(replicas):
    renewal = Call(METHODS["ListModels"], model_service_pb2.ListModelsRequest(), lambda *_: None)
    with replicas[0].start().client() as client:
        client._leases.keep("anything", 0.2, renewal)
        eventually(lambda: replicas[0].calls(method="ListModels") >= 2)
