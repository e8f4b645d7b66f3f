"""A file in format 2, which every later release must open whole. Never write the fixture anew."""

from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import gausscore_server
from gausscore import InvalidArgument
from gausscore_server.models.file import load_model
from gausscore_server.ops.steps import complete

FILE = Path(__file__).with_name("format_2.safetensors")


def test_a_format_2_file_opens_with_all_that_was_put_in_it():
    with gausscore_server.embedded(files={"new": FILE}, device="cpu") as client:
        model = client.model("new")
        info, contents, best = model.info(), model.read(), model.top_k(heads="NA", relations="is near", k=4)

    assert info.version == "20b81eaa80ef92cce18380d5"
    assert (contents.entity_labels, contents.removed.tolist()) == (["007", "gone", "NA", "Zürich"], [1])
    assert {name: ids.tolist() for name, ids in contents.tags.items()} == {"big": [3], "empty": [], "städte": [0, 3]}
    assert contents.known.tolist() == [[0, 0, 2], [3, 0, 0]]
    assert contents.entities.mean.tolist() == [[0, 1], [0, 0], [2, -1], [0.5, 0.25]]
    assert contents.entities.spread.tolist() == [[1, 1], [1, 1], [2, 2], [0.5, 0.5]]
    assert sorted(best.ids[0]) == [0, 2, 3]


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("tag_members", np.int32([2, 0, 3]), "do not match the hash"),
        ("tag_members", np.int32([3, 0, 4]), "ids run from 0 to 3"),
        ("tag_members", np.int32([3, 0, 1]), "which was removed"),
        ("tag_offsets", np.int64([0, 2, 1, 3]), "its tags are damaged"),
        ("tag_offsets", np.int64([0, 3]), "a length for each name"),
        ("removed", np.int32([]), "do not match the hash"),
        ("removed", np.int32([-1]), "ids run from 0 to 3"),
        ("removed", np.float32([1]), "must be a list of entity ids"),
    ],
)
def test_damaged_tags_or_removals_are_refused(tmp_path, name, values, message):
    with safe_open(FILE, "numpy") as file:
        save_file(load_file(FILE) | {name: values}, tmp_path / "damaged", file.metadata())
    with pytest.raises(InvalidArgument, match=message):
        complete(load_model(tmp_path / "damaged", lambda builder: None))
