"""Every stated limit, on a server whose memory is capped far below what the refused calls would take."""

import asyncio
import contextlib
import threading

import grpc
import numpy as np
import pytest

import gausscore
from gausscore import Gaussian
from gausscore_server import embedded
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
    ("max-queue-bytes", lambda c, m: m.evaluate([[0, 0, 1]], known=ones(600_000, 3, dtype=np.int32))),
    ("max-queue-bytes", lambda c, m: m.evaluate([[0, 0, 1]], ks=range(1, 101), bootstrap=100_000)),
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


@contextlib.contextmanager
def held_open(server, count, size, sent=0, drip=False):
    """Calls that announce a payload of `size` bytes, send some of them, and then stall or send a byte at a time."""
    over, message = threading.Event(), request_class("Metrics")

    def requests():
        yield message(payload={"size": size}).SerializeToString()
        for _ in range(sent // MB):
            yield message(payload={"chunk": bytes(MB)}).SerializeToString()
        while not over.wait(0.05 if drip else None):
            yield message(payload={"chunk": b"x"}).SerializeToString()

    with grpc.insecure_channel(server.target) as channel:
        try:
            calls = [channel.stream_stream("/gausscore.v1.TensorService/Metrics")(requests()) for _ in range(count)]
            yield calls  # gRPC cancels a call that nothing refers to
        finally:
            over.set()


def test_calls_past_the_limit_on_their_number_are_refused(capped, limited):
    with held_open(capped, 24, 8):
        eventually(lambda: capped.metric("gausscore_calls_in_progress") == 24)
        with pytest.raises(gausscore.ResourceExhausted, match="max-queue-calls"):
            limited.models()


def test_a_payload_that_is_only_announced_takes_nothing_from_other_callers(capped, limited):
    with held_open(capped, 20, 7 * MB):
        eventually(lambda: capped.metric("gausscore_calls_in_progress") == 20)
        assert limited.metrics(ones(1400, 1400)).mean_rank == 700.5


def test_large_calls_that_fill_the_queue_keep_out_large_calls_but_not_small_ones(capped, limited):
    with held_open(capped, 5, 7 * MB, sent=5 * MB), held_open(capped, 1, 4 * MB + 999_000, sent=4 * MB):
        eventually(lambda: capped.metric("gausscore_queue_bytes") >= 29 * MB)
        with pytest.raises(gausscore.ResourceExhausted, match="max-queue-bytes"):
            limited.metrics(ones(1400, 1400))
        assert len(limited.model("m").top_k(heads=0, relations=0).ids[0]) == 10


@pytest.mark.parametrize("drip", [False, True])
def test_a_caller_that_stalls_or_sends_a_byte_at_a_time_is_dropped(drip):
    with embedded(device="cpu", stall_seconds=0.3) as client, held_open(client, 1, MB, drip=drip) as [stalled]:
        assert stalled.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert "stall-seconds" in stalled.details()


@pytest.mark.parametrize("second", [0, 8])
def test_tensors_that_share_bytes_of_a_payload_are_refused(capped, limited, second):
    message = request_class("Evaluate")
    known = [{"dtype": "DATA_TYPE_INT64", "shape": [1, 3], "range": {"offset": at, "length": 24}} for at in (0, second)]
    request = message(model={"name": "m"}, triples={"ints": [0, 0, 1], "shape": [1, 3]}, known=known)
    request.payload.size = 48
    messages = [each.SerializeToString() for each in (request, message(payload={"chunk": bytes(48)}))]
    with grpc.insecure_channel(capped.target) as channel:
        status, details, *_ = call(channel, "Evaluate", messages)
    assert (status, details) == ("INVALID_ARGUMENT", "the payload ranges of two tensors overlap")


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
