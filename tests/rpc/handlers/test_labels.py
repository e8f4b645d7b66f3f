"""Labels through a real server: looking them up, their spellings, and large numbers of them in either direction."""

import asyncio
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gausscore import AsyncClient, Gaussian, InvalidArgument
from gausscore._calls import Call
from gausscore.v1 import query_service_pb2, tensor_pb2
from gausscore.v1.codec import FEW_STRINGS, Packer
from gausscore.v1.methods import METHODS

PAULO, ZURICH, CAFE = "São Paulo", "Zürich", "café"


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def put(client, name, entities, relations=("in",)):
    """Entities on a line at their ids, so that the best tails of (0, r, ?) are 0, 1, 2 and so on."""
    tables = {
        "entities": Gaussian(np.arange(len(entities), dtype=np.float32)[:, None], np.ones(len(entities))),
        "relations": Gaussian(np.zeros((len(relations), 1)), np.ones(len(relations))),
    }
    return client.put_model(name, **tables, similarity="kl", entity_labels=entities, relation_labels=relations)


@pytest.fixture(scope="module")
def places(client):
    return put(client, "places", [PAULO, decomposed(ZURICH), CAFE, decomposed(CAFE), "in", "France"], ["near", "in"])


def test_look_up_gives_both_ids_of_each_label_and_minus_one_for_none(places):
    found = places.look_up([["in", "near"], ["France", "Spain"]])
    assert (found.entities.tolist(), found.relations.tolist()) == ([[4, -1], [5, -1]], [[1, 0], [-1, -1]])
    assert found.version == places.version
    assert places.look_up([]).entities.shape == (0,)
    with pytest.raises(InvalidArgument, match="labels holds int64; it must hold text"):
        places.look_up([1])


def test_look_up_suggests_what_one_misspelt_label_may_be(places):
    found = places.look_up(["frnace"], suggest=True)
    assert (found.near_entities, found.near_relations) == (["France"], [])
    with pytest.raises(InvalidArgument, match="with suggest it must have one"):
        places.look_up(["a", "b"], suggest=True)


@pytest.mark.parametrize("copies", [1, FEW_STRINGS])
def test_composed_and_decomposed_spellings_match_unless_the_model_has_both(places, copies):
    asked = [decomposed(PAULO), ZURICH, CAFE, decomposed(CAFE), "Sao Paulo", "Genève"] * copies
    assert places.look_up(asked).entities.tolist() == [0, 1, 2, 3, -1, -1] * copies
    assert places.score(asked[:2], "in", "France").tolist() == places.score([0, 1], 1, 5).tolist()


def test_a_third_spelling_of_two_labels_matches_neither(client):
    angstrom = "\N{ANGSTROM SIGN}"
    assert put(client, "units", ["Å", "x"]).look_up([angstrom]).entities.tolist() == [0]
    assert put(client, "units", ["Å", decomposed("Å")]).look_up([angstrom]).entities.tolist() == [-1]


def test_many_labels_of_any_length_travel_both_ways(client):
    labels = ["", "\0", "é" * 64, "x" * 127, "y" * 20_000, *(f"{i}" * (i % 9 + 1) + "." * (i % 9) for i in range(5000))]
    model = put(client, "many", labels)
    assert model.look_up(labels[::-1]).entities.tolist() == list(range(len(labels)))[::-1]
    assert model.top_k(heads=[0], relations=[0], k=len(labels)).labels[0].tolist() == labels
    triples = [[label, "in", label] for label in labels]
    triples[4321][2] = "unknown"
    with pytest.raises(InvalidArgument, match=r"known\[4321, 2\] is 'unknown', which is no entity"):
        model.evaluate(triples[:1], known=triples)


@given(st.lists(st.text(max_size=70), min_size=1, max_size=5))
def test_the_client_serialises_labels_exactly_as_protobuf_does(texts):
    texts, tensor = texts * (FEW_STRINGS // len(texts) + 1), tensor_pb2.Tensor()
    Packer(np.inf).put(tensor, np.array(texts, object))
    assert tensor.data == tensor_pb2.Tensor(strings=texts).SerializeToString()


def send(model, method, request):
    return model._send(Call(METHODS[method], request, lambda response, _: response))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\x32\x01a", "has 1 values, but shape"),
        (b"\x32\x01a\x32\x7fb", "does not hold"),
        (b"\x32\xff" * 4, "does not"),
    ],
)
def test_bytes_that_are_not_the_declared_labels_are_refused(places, data, problem):
    labels = {"dtype": "DATA_TYPE_STRING", "shape": [2], "data": data}
    with pytest.raises(InvalidArgument, match=problem):
        send(places, "LookUp", query_service_pb2.LookUpRequest(model={"name": "places"}, labels=labels))


def test_no_labels_as_bytes_are_no_keys(places):
    nothing = {"dtype": "DATA_TYPE_STRING", "shape": [0]}
    queries = {"heads": {"keys": nothing}, "relations": nothing}
    request = query_service_pb2.ScoreRequest(model={"name": "places"}, queries=queries, answers=nothing)
    assert send(places, "Score", request).scores.shape == [0]


def test_the_server_refuses_a_mask_as_candidates_from_any_client(places):
    mask = {"dtype": "DATA_TYPE_UINT8", "shape": [6], "data": bytes([0, 0, 0, 1, 1, 1])}
    queries = {"heads": {"keys": {"ints": [0]}}, "relations": {"ints": [0]}}
    request = query_service_pb2.TopKRequest(model={"name": "places"}, queries=queries, k=3, candidates={"keys": mask})
    with pytest.raises(InvalidArgument, match="candidates holds only 0 and 1 as uint8, like a mask"):
        send(places, "TopK", request)


def test_score_takes_the_triples_that_evaluate_takes(places, server):
    triples, expected = [[PAULO, "in", "France"], [CAFE, "near", "in"]], places.score([0, 2], [1, 0], [5, 4]).tolist()
    frame = pd.DataFrame([row[::-1] for row in triples], columns=["object", "predicate", "subject"])
    for given_as in (triples, frame, np.array([[0, 1, 5], [2, 0, 4]])):
        assert places.score(given_as).tolist() == expected
    assert (places.score(triples[0]).item(), places.score([]).shape) == (expected[0], (0,))

    async def score_async():
        async with AsyncClient(server.target) as client:
            return await client.model("places").score(triples)

    assert asyncio.run(score_async()).tolist() == expected
    with pytest.raises(InvalidArgument, match=r"triples has shape \(1, 2\)"):
        places.score([[0, 1]])
    with pytest.raises(InvalidArgument, match="or heads, relations and tails"):
        places.score([0], [1])
