"""What users really pass gets the answer that plain arrays get, or an error that names the argument."""

import asyncio
import datetime

import numpy as np
import pandas as pd
import pytest
import torch

import gausscore
import gausscore.torch
from gausscore import Gaussian, InvalidArgument
from tests.graphs import Graph, in_order

GRAPH = Graph.random(labelled=True)
TRIPLES = [[0, 0, 1], [2, 1, 3]]
POINT = Gaussian([0.0], 1.0)


@pytest.fixture(scope="module")
def model(client):
    return GRAPH.put(client, "inputs")


def test_labels_in_a_mapping_follow_their_ids_and_not_its_order(client):
    labelled = in_order([3, 2, 1], entity_labels={"c": 2, "a": 0, "b": 1}).put(client)
    assert list(labelled.top_k(heads=0, relations=0).labels[0]) == ["a", "b", "c"]


@pytest.mark.parametrize("collect", [iter, pd.Series, lambda lists: dict(enumerate(lists)).values()])
@pytest.mark.parametrize("lists", [[[1, 2], [3, 4]], [[1, 2], [3]]])
def test_each_query_keeps_its_own_candidates_in_any_collection(client, collect, lists):
    ordered = in_order([5, 4, 3, 2, 1]).put(client)
    assert [list(ids) for ids in ordered.top_k(heads=[0, 0], relations=0, candidates=collect(lists)).ids] == lists
    assert [list(ids) for ids in ordered.hard_negatives([[0, 0, 0]] * 2, candidates=collect(lists)).ids] == lists


@pytest.mark.parametrize("collect", [list, iter])
def test_an_upload_and_an_update_take_known_triples_in_several_parts(client, collect):
    parts = [np.array([[0, 0, 1], [0, 0, 2]]), [], torch.tensor([[1, 0, 2]])]
    uploaded = in_order([3, 2, 1], known=collect(parts)).put(client)
    assert sorted(uploaded.read().known.tolist()) == [[0, 0, 1], [0, 0, 2], [1, 0, 2]]
    assert in_order([3, 2, 1]).put(client).update(known=collect(parts)).version == uploaded.version


def test_data_frames_and_their_columns_serve_as_keys_and_as_numbers(client, model):
    frame, labels = pd.DataFrame(TRIPLES), pd.DataFrame(GRAPH.triple_keys(np.array(TRIPLES)))
    expected = model.evaluate(TRIPLES).both
    for triples in (frame, frame.astype("Int64"), labels, labels.astype("category"), labels.apply(tuple, axis=1)):
        assert model.evaluate(triples).both == expected
    scores = np.array([[1, 2, 3], [3, 2, 1]], np.float32)
    for given in (pd.Series(list(scores)), pd.DataFrame(scores).astype("Float32")):
        assert client.metrics(given).mean_rank == 2


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, torch.uint64])
def test_ids_may_be_tensors_of_any_integer_type(model, dtype):
    GRAPH.check(model.score(*torch.tensor(TRIPLES).to(dtype).T), [0, 2], [0, 1], [1, 3])


@pytest.mark.parametrize("wrong", [2**32, -(2**32)])
def test_an_id_among_many_is_never_cut_to_32_bits(model, wrong):
    tails = np.zeros(300_000, np.int64)
    assert (model.score(1, 0, tails) == model.score(1, 0, 0)).all()
    tails[7] = wrong
    with pytest.raises(InvalidArgument, match=rf"tails\[7\] is {wrong};"):
        model.score(1, 0, tails)


def test_one_frozen_part_needs_no_list(client):
    gradients = client.pair_similarity_gradients(POINT, Gaussian([2.0], 1.0), 1, frozen="item.spread")
    assert gradients["item"].mean == -2 and gradients["item"].spread is None


@pytest.mark.parametrize("timeout", [1e12, float("inf"), np.float32(30), 30])
def test_a_timeout_may_be_any_number_however_long(model, timeout):
    with model.stream() as stream:
        assert stream.score(0, 0, 1, timeout=timeout) == model.score(0, 0, 1, timeout=timeout)


def test_a_validator_keeps_an_option_that_came_as_a_generator(client):
    with gausscore.Validator(client, TRIPLES, similarity="kl", ks=map(int, ["2", "5"])) as validator:
        reports = [validator.submit(GRAPH.entities, GRAPH.relations) for _ in range(2)]
    assert [list(report.result().both.hits) for report in reports] == [[2, 5], [2, 5]]


def put(client, **change):
    return client.put_model("refused", **{**vars(GRAPH), **change})


REFUSED = [
    ("entity_labels is a set", lambda c, m: put(c, entity_labels=set(GRAPH.entity_labels))),
    ("relation_labels is a mapping", lambda c, m: put(c, relation_labels={"a": 1, "b": 2, "c": 3})),
    ("entities is a set", lambda c, m: m.update(entities=({0, 1}, Gaussian(np.ones((2, 5)), 1)))),
    ("exclude is a mapping", lambda c, m: m.top_k(heads=[0, 1], relations=0, exclude={0: [2], 1: [3]})),
    ("goes in head_negatives", lambda c, m: m.evaluate(TRIPLES, candidates=[[1, 2], [3, 4]])),
    ("bootstrap is True", lambda c, m: m.evaluate(TRIPLES, bootstrap=True)),
    ("confidence is '95%'", lambda c, m: m.evaluate(TRIPLES, bootstrap=10, confidence="95%")),
    ("ks is 10", lambda c, m: m.evaluate(TRIPLES, ks=10)),
    ("one of both, head, tail", lambda c, m: m.evaluate(TRIPLES, side=["head", "tail"])),
    ("k is tensor", lambda c, m: m.top_k(heads=0, relations=0, k=torch.tensor(2.5))),
    ("k is array", lambda c, m: m.top_k(heads=0, relations=0, k=np.array([1, 2]))),
    ("heads is not a rectangular array", lambda c, m: m.score(torch.tensor([1]).to_sparse(), 0, 0)),
    ("timeout is datetime", lambda c, m: m.info(timeout=datetime.timedelta(seconds=1))),
    ("timeout is nan", lambda c, m: m.info(timeout=float("nan"))),
    ("scale is None", lambda c, m: put(c, scale=None)),
    ("like must be a handle", lambda c, m: put(c, like="inputs")),
    ("name and version must be text", lambda c, m: c.model("inputs", 3)),
    ("name and version must be text", lambda c, m: c.delete_model(m)),
    ("scores must be .* not generator", lambda c, m: c.metrics(row for row in TRIPLES)),
    ("frozen is", lambda c, m: c.pair_similarity_gradients(POINT, POINT, 1, frozen=[POINT])),
    ("not AsyncClient", lambda c, m: gausscore.torch.loss(gausscore.AsyncClient(c.target), torch.ones(1, 2))),
    ("target is 50051", lambda c, m: gausscore.Client(50051)),
    ("tls must be", lambda c, m: gausscore.Client(c.target, tls="ca.pem")),
    ("token must be a str", lambda c, m: gausscore.Client(c.target, token=b"some bytes")),
]


@pytest.mark.parametrize(("message", "ask"), REFUSED)
def test_input_that_could_be_misread_is_refused_by_name(client, model, message, ask):
    with pytest.raises(InvalidArgument, match=message):
        ask(client, model)


@pytest.mark.parametrize("kind", [gausscore.Client, gausscore.AsyncClient])
def test_both_clients_take_a_session_of_plain_lists(server, kind):
    async def result(value):
        return await value if asyncio.iscoroutine(value) else value

    async def use(client):
        unit, scores = Gaussian([[0, 0]], [[1, 1]]), [[3, 2, 1], [1, 2, 3]]
        assert await result(client.similarity(unit, Gaussian([0, 0], 2), unit, kind="kl", exact=True)) == [0]
        assert await result(client.pair_similarity(unit, Gaussian([3, 4], std=1), kind="wasserstein")) == [-25]
        loss = await result(client.loss(scores, kind="infonce", temperature=0.1, gradient=True))
        assert loss.value == pytest.approx(10, abs=1e-3) and loss.gradient.shape == (2, 3)
        metrics = await result(client.metrics(scores, [[0, 0, 0], [0, 1, 0]], ks=[1, 10], ties="realistic"))
        assert (metrics.mrr, metrics.hits, metrics.skipped_rows) == (0.5, {1: 0, 10: 1}, 1)

        line = Gaussian([[0], [1], [3]], [[1]] * 3)
        await result(client.put_model("lists", entities=line, relations=Gaussian([[0]], [[2]]), similarity="kl"))
        model = client.model("lists")
        assert list(await result(model.score([0], [0], [0, 1, 2]))) == pytest.approx([0, -0.25, -2.25], abs=1e-6)
        assert list((await result(model.top_k(tails=[2], relations=[0], k=10))).ids[0]) == [2, 1, 0]
        assert (await result(model.evaluate([[0, 0, 2]], known=[[0, 0, 1]]))).tail.ranks == [2]
        assert (await result(model.embeddings(entities=[2, 1]))).mean.tolist() == [[3], [1]]
        await result(client.delete_model("lists"))
        await result(client.close())

    asyncio.run(use(kind(server.target)))


def test_an_upload_and_an_update_take_known_ids_and_labels_together(client):
    parts, labels = [[[0, 0, 1]], [["c", "r", "a"]]], {"entity_labels": list("abc"), "relation_labels": ["r"]}
    uploaded = in_order([3, 2, 1], known=parts, **labels).put(client)
    assert sorted(uploaded.read().known.tolist()) == [[0, 0, 1], [2, 0, 0]]
    assert in_order([3, 2, 1], **labels).put(client).update(known=parts).version == uploaded.version
