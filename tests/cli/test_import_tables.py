"""`gausscore import tables`, checked by reading its output with the safetensors library."""

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from gausscore_server.models import building
from tests.commands import gausscore


def tables(dtype=np.float32, entities=3):
    random = np.random.default_rng(0)
    rows = {"entity": entities, "relation": 2}
    return {
        f"{noun}_{part}": random.uniform(0.5, 2, (count, 4)).astype(dtype)
        for noun, count in rows.items()
        for part in ("mean", "variance")
    }


@pytest.fixture
def run(tmp_path):
    def run(*options, source="in.npz", out="out.safetensors", similarity="kl", **tensors):
        if tensors:
            np.savez(tmp_path / source, **tensors)
        return gausscore("import", "tables", tmp_path / source, tmp_path / out, "--similarity", similarity, *options)

    return run


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_tables_keep_their_precision(run, tmp_path, dtype):
    save_file(tables(dtype), tmp_path / "in.safetensors")
    assert run(source="in.safetensors").status == 0
    written = load_file(tmp_path / "out.safetensors")
    for name, table in tables(dtype).items():
        assert written[name].dtype == dtype and np.array_equal(written[name], table)


@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda table: table.astype(">f4")])
def test_a_compressed_npz_of_many_blocks_arrives_whole_in_any_order_of_bytes(run, tmp_path, monkeypatch, arrange):
    monkeypatch.setattr(building, "_BLOCK_VALUES", 1)
    given = tables(entities=2500)
    np.savez_compressed(tmp_path / "in.npz", notes=np.array([{}]), **{name: arrange(t) for name, t in given.items()})
    assert run("--json").json["entities"] == 2500
    written = load_file(tmp_path / "out.safetensors")
    assert all(np.array_equal(written[name], table) for name, table in given.items())


def test_settings_labels_and_known_triples_are_stored(run, write, tmp_path):
    labels = "--entities", write("entities.txt", "NA\n007\n7\n"), "--relations", write("relations.txt", "r\n")
    known = "--known", write("a.txt", "7 r NA\n"), "--known", write("b.csv", "007,r,7\n07,r,7\n")
    options = *labels, *known, "--no-exact", "--scale", -2, "--inverse-relations"
    assert "b.csv, line 2: the head is '07', which is no entity" in run(*options, **tables()).error
    assert run(*options, "--skip-unknown", "--json", similarity="expected_likelihood").json["skipped_known"] == 1
    with safe_open(tmp_path / "out.safetensors", "numpy") as file:
        settings = {"similarity": "expected_likelihood", "exact": "false", "scale": "-2.0", "inverse_relations": "true"}
        assert settings.items() <= file.metadata().items()
        assert sorted(file.get_tensor("known").tolist()) == [[1, 0, 2], [2, 0, 0]]
        assert file.get_tensor("entity_label_bytes").tobytes() == b"NA0077"


def test_relations_without_a_label_file_are_labelled_by_id(run, write):
    outcome = run("--entities", write("e.txt", "a\nb\nc\n"), "--known", write("k.txt", "a 1 b\n"), "--json", **tables())
    assert outcome.json["known_triples"] == 1
    assert "without --relations" in outcome.err


def test_tables_without_relations_are_items(run, write):
    items = {"entity_mean": np.zeros((3, 2)), "entity_variance": np.ones(3)}
    assert "3 items; wasserstein" in run(similarity="wasserstein", **items).out
    assert "takes no --relations" in run("--relations", write("r.txt", "r\n")).error


def test_a_failed_import_says_why_and_leaves_the_old_output(run, write, tmp_path):
    write("out.safetensors", "old")
    spoiled = tables()
    spoiled["relation_variance"][1, 2] = np.nan
    assert "relations.variance[1, 2] is nan" in run(**spoiled).error
    assert "no tensor of numbers named entity_mean" in run(**{**tables(), "entity_mean": np.array([{}])}).error
    assert "compares pairs" in run(similarity="wasserstein", **tables()).error
    assert "would overwrite the input" in run(out="in.npz").error
    assert "is a folder or a device" in run(out=".").error
    assert "there is no file" in run(source="absent.npz").error
    for name, message in (
        ("x.npz", "not a whole .npz"),
        ("x.safetensors", "not a whole .safe"),
        ("x.pt", "is neither"),
    ):
        assert message in run(source=write(name, "junk").name).error
    assert (tmp_path / "out.safetensors").read_text() == "old"
    assert not list(tmp_path.glob(".*"))
