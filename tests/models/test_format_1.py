"""A file in format 1, which every later release must open whole. Never write the fixture anew."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import xxhash

import gausscore_server
from tests import oracle
from tests.graphs import Graph


def test_a_format_1_file_opens_with_all_that_was_put_in_it():
    file = Path(__file__).with_name("format_1.safetensors")
    with gausscore_server.embedded(files={"old": file}, device="cpu") as client:
        model = client.model("old")
        info, contents, score = model.info(), model.read(), model.score("007", "is near", "NA")

    assert info.version == "38a876c2fcb209b0c2f745dd"
    assert (info.similarity, info.exact, info.scale, info.inverse_relations) == ("expected_likelihood", False, -2, True)
    assert contents.entity_labels == ["007", "NA", "Zürich"]
    assert contents.relation_labels == ["is near"]
    assert contents.known.tolist() == [[0, 0, 1], [2, 0, 0]]
    assert contents.entities.mean.tolist() == [[0, 1], [2, -1], [0.5, 0.25]]  # stored in float16
    assert contents.entities.spread.tolist() == [[1, 1], [2, 2], [0.5, 0.5]]  # in bfloat16, one value a row
    assert contents.relations.mean.tolist() == [[1, 0], [-1, 0]]  # in float32
    assert contents.relations.spread.tolist() == [[1, 5], [3, 4]]  # in float64
    assert score == pytest.approx(3**2 / 4 + 2**2 / 8 + math.log(4 * 8))


def plain_version(contents):
    """The version of a labelled graph as the first release computed it: the library's hash of one stream."""
    arrays = [np.array([len(contents.entity_labels), len(contents.relation_labels)]), contents.known]
    for table in (contents.entities, contents.relations):
        pages = [np.split(part, range(1024, len(part), 1024)) for part in (table.mean, table.spread)]
        arrays.append(np.array([[xxhash.xxh3_64_intdigest(page) for page in part] for part in pages], np.uint64).T)
    for labels in (contents.entity_labels, contents.relation_labels):
        encoded = [label.encode() for label in labels]
        arrays += [np.cumsum([0, *map(len, encoded)]), np.frombuffer(b"".join(encoded), np.uint8)]
    header = json.dumps([["kl", True, 1.0, False], [array.size for array in arrays]]).encode()
    return xxhash.xxh3_128_hexdigest(header + b"".join(array.tobytes() for array in arrays))[:24]


def test_a_changed_model_without_tags_or_removals_has_the_version_of_format_1(client):
    graph, random = Graph.random(entities=2046, known=20_000, labelled=True), np.random.default_rng(0)
    model = graph.put(client, "format 1")
    for number in range(4):
        for update in (
            {"entities": ([number], oracle.gaussians(random, 1, 5))},
            {"entities": ([f"new {number}"], oracle.gaussians(random, 1, 5)), "add": True},
            {"known": graph.triples(128 if number else 1, number + 5)},
        ):
            model = model.update(**update)
            assert model.version == plain_version(model.read())
