import dataclasses

import grpc
import ml_dtypes
import numpy as np
import pytest
import torch

from gausscore import Gaussian, InvalidArgument
from tests.graphs import Graph
from tests.operating import call, request_class

MEAN = np.arange(12.0).reshape(4, 3)
STD = np.array([[1.0], [2.0], [4.0], [3.0]]).repeat(3, 1)  # exact in every type


def _served(client, entities):
    return client.put_model("items", entities=entities, similarity="kl").embeddings(entities=range(4))


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda values, dtype=dtype: values.astype(dtype) for dtype in ("f2", "f4", ">f8", "i1", "u1", "i4", "u8")),
        lambda values: values.astype(ml_dtypes.bfloat16),
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
        np.asfortranarray,
        np.ndarray.tolist,
    ],
)
def test_any_type_of_numbers_is_served_as_float32(client, convert):
    served = _served(client, Gaussian(convert(MEAN), std=convert(STD)))
    assert (served.mean.dtype, served.mean.tolist()) == (np.float32, MEAN.tolist())
    assert np.array_equal(served.variance, STD**2)
    model = client.model("items")
    assert np.array_equal(
        model.score_items(Gaussian(convert(MEAN), convert(STD**2)), 1), model.score_items(range(4), 1)
    )


@pytest.mark.parametrize(
    ("spread", "variance"),
    [
        ({"log_variance": np.log(STD)}, STD),
        ({"variance": STD[:, 0]}, STD),
        ({"std": STD[:, :1]}, STD**2),
        ({"variance": [1, 2, 3]}, [[1, 2, 3]] * 4),
        ({"log_variance": 0.0}, np.ones((4, 3))),
    ],
)
def test_a_spread_comes_in_any_form_that_broadcasts(client, spread, variance):
    assert np.allclose(_served(client, Gaussian(MEAN, **spread)).variance, variance, rtol=1e-6)


def test_a_model_larger_than_a_message_reads_back_and_uploads_as_the_same_version(client):
    graph = Graph.random(entities=70_000, dimension=20, known=60_000, labelled=True, inverse_relations=True, scale=-2.0)
    graph.entity_labels[5:5000:1000] = ["", "x" * 127, "x" * 128, "é" * 20_000, "x" * 100_000]
    graph.entities.mean = np.asfortranarray(graph.entities.mean)
    model = graph.put(client)
    contents = model.read()
    assert np.array_equal(contents.entities.mean, graph.entities.mean)
    assert np.array_equal(contents.known, np.unique(graph.known, axis=0))
    assert contents.entity_labels == graph.entity_labels
    assert np.array_equal(model.embeddings(entities=graph.entity_labels[::-1]).variance, graph.entities.variance[::-1])
    assert client.put_model("copy", **vars(contents)).version == model.version


def test_rows_read_back_from_each_back_end(device_client):
    graph = Graph.random(labelled=True, inverse_relations=True)
    model = graph.put(device_client)
    assert np.array_equal(model.embeddings(entities=[[3], [4]]).mean, graph.entities.mean[[[3], [4]]])
    assert np.array_equal(model.embeddings(relations=["r2", "r0"]).variance, graph.relations.variance[[4, 5, 0, 1]])
    assert np.array_equal(model.read().entities.variance, graph.entities.variance)


def _spoiled(value, part):
    table = Gaussian(np.zeros((300_000, 5), np.float32), np.ones((300_000, 5), np.float32))
    getattr(table, part)[299_999, 2] = value
    return {"entities": table}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: _spoiled(np.nan, "mean"), r"entities.mean\[299999, 2\] is nan"),
        (lambda: _spoiled(-0.5, "variance"), r"entities.variance\[299999, 2\] is -0.5"),
        (lambda: _spoiled(0, "variance"), "kl needs variances above zero"),
        (lambda: {"entities": Gaussian(np.ones((5, 5)), np.ones(5))}, "fits both the rows and the dimensions"),
        (lambda: {"entities": Gaussian(np.ones((4, 5)), np.ones(3))}, "does not broadcast"),
        (lambda: {"entities": Gaussian(np.ones(5), 1.0)}, r"must be \(n, d\)"),
        (lambda: {"entities": Gaussian(np.ones((0, 5)), 1.0)}, r"must be \(n, d\)"),
        (lambda: {"entities": Gaussian(np.ones((4, 6)), 1.0)}, "5 dimensions and entities 6"),
        (lambda: {"inverse_relations": True}, "each takes two"),
        (lambda: {"similarity": "wasserstein"}, "compares pairs"),
        (lambda: {"scale": 0.0}, "scale is 0"),
        (lambda: {"relation_labels": ["a", "b", "a"]}, r"relation_labels\[2\] is 'a', as is \[0\]"),
        (lambda: {"relation_labels": ["a"]}, "1 relation labels for 3"),
        (lambda: {"relation_labels": [1, 2, 3]}, "a list of text"),
        (lambda: {"known": [[0, 0, 12]]}, r"known\[0, 2\] is 12"),
    ],
)
def test_a_bad_upload_is_told_what_is_wrong_and_replaces_nothing(client, change, message):
    graph = Graph.random()
    model = graph.put(client)
    with pytest.raises(InvalidArgument, match=message):
        dataclasses.replace(graph, **change()).put(client)
    assert client.model("graph").info().version == model.version


def test_a_bad_key_far_into_the_known_triples_is_told_its_row(client):
    graph = Graph.random(labelled=True)
    model, triples = graph.put(client), graph.triples(100_000)
    labels = np.array(graph.triple_keys(triples), object)
    assert model.update(known=labels).version == dataclasses.replace(graph, known=triples).put(client).version
    triples[99_998, 2], labels[99_998, 2] = 12, "nobody"
    for known in (triples, labels):
        with pytest.raises(InvalidArgument, match=r"known\[99998, 2\] is (12|'nobody')"):
            client.model("graph").update(known=known)


def test_a_new_label_that_is_given_twice_is_told_its_place(client):
    model = Graph.random(labelled=True).put(client)
    with pytest.raises(InvalidArgument, match=r"entities.keys\[2\] is new; it is given twice"):
        model.update(entities=(["new", "é 3", "new"], Gaussian(np.ones((3, 5)), 1.0)), add=True)


def test_an_upload_whose_tensors_share_bytes_is_refused_before_its_payload(server):
    mean = {"dtype": "DATA_TYPE_FLOAT32", "shape": [4, 2], "range": {"length": 32}}
    model = {"settings": {"similarity": "SIMILARITY_KL"}, "entities": {"mean": mean, "variance": mean}}
    request = request_class("PutModel")(name="overlapping", contents=model, payload={"size": 32})
    with grpc.insecure_channel(server.target) as channel:
        status, message = call(channel, "PutModel", [request.SerializeToString()])[:2]
    assert (status, message) == ("INVALID_ARGUMENT", "the payload ranges of two tensors overlap")


def test_an_update_adds_more_labels_than_fit_in_a_list(client):
    labels = [f"new {i}" for i in range(20_000)]
    model = Graph.random(labelled=True).put(client)
    with pytest.raises(InvalidArgument, match=r"entities.keys\[20000\] is new 7; it is given twice"):
        model.update(entities=([*labels, "new 7"], Gaussian(np.ones((20_001, 5)), 1.0)), add=True)
    model = model.update(entities=(labels, Gaussian(np.ones((20_000, 5)), 1.0)), add=True)
    assert model.read().entity_labels[12:] == labels
