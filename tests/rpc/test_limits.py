"""Every stated limit, on a server whose memory is capped far below what the refused calls would take."""

import asyncio
import threading

import grpc
import numpy as np
import pytest

import gausscore
from gausscore import Gaussian
from tests import faults
from tests.operating import TWO_CORES, call, cap_memory, contents, eventually, request_class, table
from tests.servers import Server

MB = 1_000_000
LIMITS = {
    "max-request-bytes": 8 * MB,
    "max-result-bytes": 8 * MB,
    "max-queue-bytes": 30 * MB,
    "max-queue-calls": 24,
    "max-queue-seconds": 0.01,
    "max-long-jobs": 2,
    "max-models": 3,
    "max-model-bytes": 20 * MB,
    "stall-seconds": 2,
}


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def capped(switches):
    arguments = [f"--{name}={value}" for name, value in LIMITS.items()]
    with Server(*arguments, command=faults.COMMAND, env={"FAULTS": str(switches), **TWO_CORES}) as server:
        cap_memory(server, 500 * MB)
        yield server


@pytest.fixture
def limited(capped):
    """A client. After each test, the server holds nothing of it and answers as before."""
    with capped.client() as client:
        model = client.put_model("m", **contents(20_000, 32))
        expected = model.score(0, 0, 1)
        yield client
        eventually(lambda: capped.metric("gausscore_calls_in_progress") == capped.metric("gausscore_queue_bytes") == 0)
        assert model.score(0, 0, 1) == expected


def ones(*shape, dtype=np.float32):
    """An array that takes no memory."""
    return np.broadcast_to(dtype(1), shape)


def unit(*shape):
    return Gaussian(ones(*shape), ones(*shape))


IDS = np.zeros(50_000, int)
TOO_MUCH = [
    ("max-request-bytes", lambda c, m: c.metrics(ones(1 << 16, 1 << 16))),
    ("max-request-bytes", lambda c, m: m.update(entities=([0], unit(1 << 24, 32)))),
    ("max-request-bytes", lambda c, m: m.evaluate(ones(1 << 21, 3, dtype=np.int64))),
    ("max-request-bytes", lambda c, m: c.put_model("n", known=ones(1 << 21, 3, dtype=np.int64), **contents())),
    ("max-result-bytes", lambda c, m: m.score(IDS[:, None], 0, IDS)),
    ("max-result-bytes", lambda c, m: m.top_k(heads=IDS, relations=0, k=20_000)),
    ("max-result-bytes", lambda c, m: m.score_candidates(heads=IDS, relations=0, candidates=IDS)),
    ("max-result-bytes", lambda c, m: m.embeddings(entities=IDS)),
    ("max-result-bytes", lambda c, m: c.pair_similarity(unit(50_000, 1, 1), unit(50_000, 1), kind="kl")),
    ("max-result-bytes", lambda c, m: c.similarity(unit(2000, 1, 1, 1), unit(2000, 1, 1), unit(2000, 1), kind="kl")),
    ("max-model-bytes", lambda c, m: c.put_model("n", entities=unit(1 << 24, 128), similarity="kl")),
    ("16,384", lambda c, m: c.put_model("n", entities=unit(1, 16_385), similarity="kl")),
    ("2,147,483,647", lambda c, m: c.put_model("n", entities=unit(1 << 31, 1), similarity="kl")),
    ("16 ", lambda c, m: m.score(ones(*[1] * 17, dtype=np.int64), 0, 0)),
    ("100", lambda c, m: m.evaluate([[0, 0, 1]], ks=range(1, 102))),
    ("100,000", lambda c, m: m.evaluate([[0, 0, 1]], bootstrap=100_001)),
]


@pytest.mark.parametrize(("limit", "ask"), TOO_MUCH)
def test_a_call_past_a_limit_is_refused_with_that_limit(limited, limit, ask):
    with pytest.raises(gausscore.InvalidArgument, match=limit):
        ask(limited, limited.model("m"))


def test_calls_just_within_the_limits_are_answered(limited):
    model = limited.model("m")
    assert np.ptp(model.score(IDS[:1400, None], 0, IDS[:1400])) == 0
    assert limited.metrics(ones(1400, 1400)).mean_rank == 700.5
    assert limited.put_model("n", entities=unit(19_000, 128), similarity="kl").info().entities == 19_000
    limited.delete_model("n")


def test_a_message_past_four_mebibytes_is_refused(capped, limited):
    with grpc.insecure_channel(capped.target) as channel:
        assert call(channel, "Score", [bytes(1 + (4 << 20))])[0] == "RESOURCE_EXHAUSTED"


def test_a_full_server_replaces_a_model_but_adds_none(limited):
    for name in ("second", "third"):
        limited.put_model(name, entities=table(1), similarity="kl")
    with pytest.raises(gausscore.ResourceExhausted, match="max-models"):
        limited.put_model("fourth", entities=table(1), similarity="kl")
    assert limited.put_model("third", entities=table(2), similarity="kl").info().entities == 2
    for name in ("second", "third"):
        limited.delete_model(name)


@pytest.mark.parametrize(("limit", "size", "admitted"), [("max-queue-calls", 8, 24), ("max-queue-bytes", 7 * MB, 4)])
def test_callers_that_stall_fill_the_queue_no_further_than_its_limit_and_are_dropped(
    capped, limited, limit, size, admitted
):
    over = threading.Event()

    def stalling():
        yield request_class("Metrics")(payload={"size": size}).SerializeToString()
        over.wait()

    with grpc.insecure_channel(capped.target) as channel:
        calls = [channel.stream_stream("/gausscore.v1.TensorService/Metrics")(stalling()) for _ in range(30)]
        endings = [each.details() for each in calls]
        over.set()
    assert sum("stall-seconds" in ending for ending in endings) == admitted
    assert sum(limit in ending for ending in endings) == 30 - admitted


@pytest.mark.parametrize(
    ("limit", "ask"),
    [
        ("max-long-jobs", lambda model: model.evaluate([[0, 0, 1]])),
        ("max-queue-seconds", lambda model: model.top_k(heads=IDS[:64], relations=0, k=1)),
    ],
)
def test_work_that_a_busy_device_cannot_take_is_refused_without_waiting_for_it(capped, limited, switches, limit, ask):
    async def overload():
        async with gausscore.AsyncClient(capped.target) as client:
            (switches / "scan").touch()
            calls = [asyncio.ensure_future(ask(client.model("m"))) for _ in range(24)]
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED, timeout=20)
            (switches / "scan").unlink()
            return await asyncio.gather(*calls, return_exceptions=True)

    refusals = [each for each in asyncio.run(overload()) if isinstance(each, Exception)]
    assert 0 < len(refusals) < 24
    assert all(isinstance(each, gausscore.ResourceExhausted) and limit in str(each) for each in refusals)
