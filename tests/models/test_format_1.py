"""A file in format 1, which every later release must open whole. Never write the fixture anew."""

import math
from pathlib import Path

import pytest

import gausscore_server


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
