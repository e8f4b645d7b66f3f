"""The tensor service as a caller in another language sees it: messages written by hand."""

import subprocess
import sys

import grpc
import pytest
from google.protobuf import json_format

from gausscore._calls import stub
from gausscore.v1.methods import METHODS

SCORES = {"shape": [1, 2], "floats": [0, 1]}
POINT = {"mean": {"floats": [0, 0]}, "variance": {"floats": [1, 1]}}
PAIR = {"query": POINT, "item": POINT, "kind": "SIMILARITY_KL"}


@pytest.fixture(scope="module")
def call(server):
    with grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)]) as channel:

        def send(name, fields):
            request = json_format.ParseDict(fields, METHODS[name].request_class())
            [response] = stub(channel, METHODS[name])(iter([request]), timeout=60)
            return response

        yield send


def test_options_that_are_left_out_have_their_defaults(call):
    assert memoryview(call("PairSimilarity", PAIR).scores.data).cast("d")[0] == 0
    assert memoryview(call("PairSimilarity", PAIR | {"exact": False}).scores.data).cast("d")[0] == -1
    assert call("Loss", {"scores": SCORES, "kind": "LOSS_KIND_INFONCE"}).value == pytest.approx(1.3132616875)
    assert dict(call("Metrics", {"scores": SCORES}).metrics.hits) == {1: 0, 3: 1, 10: 1}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("PairSimilarity", PAIR | {"kind": 0}, "kind is unset"),
        ("PairSimilarity", PAIR | {"item": {"mean": POINT["mean"]}}, "item needs a mean and one of variance"),
        ("PairSimilarity", PAIR | {"item": POINT | {"mean": {"strings": ["a", "b"]}}}, "item.mean must hold numbers"),
        ("PairSimilarity", PAIR | {"backward": {}}, "weights is missing"),
        ("Similarity", {"kind": "SIMILARITY_KL"}, "head needs a mean"),
        ("Loss", {"scores": SCORES}, "kind is unset"),
        ("TrainStep", {"kind": "SIMILARITY_KL"}, "loss is unset"),
        ("Metrics", {}, "scores is missing"),
        ("Metrics", {"scores": SCORES, "ks": [-1]}, "ks has -1"),
        ("Metrics", {"scores": {"dtype": "DATA_TYPE_FLOAT32", "shape": [1, 2], "data": "AAAA"}}, "scores has 3 bytes"),
    ],
)
def test_a_bad_message_is_an_invalid_argument_that_names_its_field(call, name, fields, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(name, fields)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in caught.value.details()


def test_a_cpu_server_never_imports_torch():
    script = """
import sys, numpy as np, gausscore, gausscore_server
rows, negatives = (gausscore.Gaussian(np.ones(shape, np.float32), 1) for shape in ((2, 3), (2, 1, 3)))
with gausscore_server.embedded(device="cpu") as client:
    client.train_step(rows, rows, rows, tail_negatives=negatives)
    query, item = gausscore.Gaussian([1], 1), gausscore.Gaussian([4], 2)
    assert client.pair_similarity_gradients(query, item, 1)["query"].mean == 1.5
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
