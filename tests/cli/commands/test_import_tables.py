"""`gausscore import tables`, checked by reading its output with the safetensors library."""

import os
import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet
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


def stored_tags(path):
    file = load_file(path)
    names = np.split(file["tag_name_bytes"], file["tag_name_offsets"][1:-1])
    members = np.split(file["tag_members"], file["tag_offsets"][1:-1])
    return {name.tobytes().decode(): ids.tolist() for name, ids in zip(names, members, strict=True)}


@pytest.mark.parametrize(
    "content",
    [
        "a\tin stock\nc\tin stock\nc\t2024\n",
        "\ufeffsku,tag\r\nc, in stock\r\nb,\r\na,in stock\r\nc,2024\r\nc,2024\r\n",
        "in stock;a\n2024;c\nin stock;c\n",
        ",Tag,price,item\n0,in stock,1.5,a\n1,in stock,2,c\n2,2024,2,c\n",
        {"category": ["in stock", None, "2024", "in stock"], "item": [0, 1, 2, 2]},
    ],
)
def test_tags_are_stored_however_their_file_is_written(run, write, tmp_path, content):
    path = write("tags", content if isinstance(content, str) else "")
    if isinstance(content, dict):
        pyarrow.parquet.write_table(pa.table(content), path)
    assert ", 2 tags;" in run("--entities", write("e.txt", "a\nb\nc\n"), "--tags", path, **tables()).out
    assert stored_tags(tmp_path / "out.safetensors") == {"2024": [2], "in stock": [0, 2]}


def test_a_bad_file_of_tags_is_explained_and_unknown_entities_can_be_skipped(run, write, tmp_path):
    options = "--entities", write("e.txt", "a\nb\nc\n"), "--tags", write("t.csv", "a,new\nz,old\nb,new\n")
    assert "t.csv, line 2: the entity is 'z', which is no entity" in run(*options, **tables()).error
    assert "has 3 columns; it needs two" in run(*options[:3], write("wide.csv", "a,new,old\nb,new,old\n")).error
    assert "has no tag" in run(*options[:3], write("bare.txt", "a\nb\n")).error
    assert "skipped 1 row" in run(*options, "--tags", write("more.csv", "c,new\n"), "--skip-unknown").err
    assert stored_tags(tmp_path / "out.safetensors") == {"new": [0, 1, 2], "old": []}


def test_relations_without_a_label_file_are_labelled_by_id(run, write):
    outcome = run("--entities", write("e.txt", "a\nb\nc\n"), "--known", write("k.txt", "a 1 b\n"), "--json", **tables())
    assert outcome.json["known_triples"] == 1
    assert "without --relations" in outcome.err


def test_tables_without_relations_are_items(run, write):
    items = {"entity_mean": np.zeros((3, 2)), "entity_variance": np.ones(3)}
    assert "3 items; wasserstein" in run(similarity="wasserstein", **items).out
    assert "takes no --relations" in run("--relations", write("r.txt", "r\n")).error


def test_a_failed_import_says_why_and_leaves_the_old_output(run, write, tmp_path):
    assert run(**tables()).status == 0
    old = (tmp_path / "out.safetensors").read_bytes()
    spoiled = tables()
    spoiled["relation_variance"][1, 2] = np.nan
    assert "in.npz, tensor 'relation_variance': relations.variance[1, 2] is nan" in run(**spoiled).error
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
    assert (tmp_path / "out.safetensors").read_bytes() == old
    assert not list(tmp_path.glob(".*"))


def imported(tmp_path, *arguments):
    """The command's outcome, and the tensors that it wrote."""
    out = tmp_path / "out.safetensors"
    outcome = gausscore("import", "tables", *arguments, out, "--similarity", "kl")
    assert outcome.status == 0, outcome.err
    return outcome, load_file(out)


def assert_same(written, given):
    assert written.keys() == given.keys()
    for name, table in given.items():
        assert written[name] == pytest.approx(table, rel=1e-6)


def test_npy_files_may_be_listed_named_by_option_or_left_in_a_folder(tmp_path, monkeypatch):
    given = tables()
    monkeypatch.chdir(tmp_path)
    for name, table in given.items():
        np.save(name, table)
    options = [word for name in given for word in (f"--{name.replace('_', '-')}", f"{name}.npy")]
    for arguments in ([f"{name}.npy" for name in given], options, [tmp_path], [tmp_path, *options]):
        assert_same(imported(tmp_path, *arguments)[1], given)


@pytest.mark.parametrize(("form", "convert"), [("variance", np.asarray), ("log-variance", np.log), ("std", np.sqrt)])
@pytest.mark.parametrize("source", ["in.npz", "in.safetensors"])
def test_the_spread_may_come_in_any_form_under_any_name(tmp_path, source, form, convert):
    given = tables()
    own = {name: convert(table) if name in "sS" else table for name, table in zip("msMS", given.values(), strict=True)}
    save_file(own, tmp_path / "in.safetensors")
    np.savez(tmp_path / "in.npz", **own)
    options = "--entity-mean", "m", f"--entity-{form}", "s", "--relation-mean", "M", f"--relation-{form}", "S"
    assert_same(imported(tmp_path, tmp_path / source, *options)[1], given)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("wrap", ["state_dict", "checkpoint", "module"])
def test_torch_files_import_and_none_of_their_code_runs(tmp_path, monkeypatch, wrap, legacy):
    torch = pytest.importorskip("torch")

    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setattr(building, "_BLOCK_VALUES", 1)
    module = torch.nn.ModuleDict({"mu": torch.nn.Embedding(2500, 4), "log_var": torch.nn.Embedding(2500, 4)})
    both = torch.rand(3, 8)
    module.register_buffer("relation_mean", both[1:, :4])  # views of one storage
    module.register_buffer("relation_std", both[1:, 4:])
    module.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    checkpoint = {"epoch": 3, "args": Marker(), "best": np.float64(0.5), "state": {"model": module.state_dict()}}
    saved = {"state_dict": module.state_dict(), "checkpoint": checkpoint, "module": module}[wrap]
    torch.save(saved, tmp_path / "in.pt", _use_new_zipfile_serialization=not legacy)

    _, written = imported(
        tmp_path, tmp_path / "in.pt", "--entity-mean", "mu", "--entity-log-variance", "log_var.weight"
    )
    expected = module.mu.weight, module.log_var.weight.exp(), both[1:, :4], both[1:, 4:] ** 2
    for name, table in zip(tables(), expected, strict=True):
        assert np.allclose(written[name], table.detach(), rtol=1e-6, atol=0)
    assert not (tmp_path / "ran").exists()


def test_a_large_table_is_never_whole_in_memory(tmp_path):
    torch = pytest.importorskip("torch")
    table = np.ones((100_000, 100), np.float32)
    np.save(tmp_path / "std.npy", table)
    torch.save({"entity_mean": torch.from_numpy(table)}, tmp_path / "in.pt")
    arguments = tmp_path / "in.pt", tmp_path / "out", "--entity-std", tmp_path / "std.npy", "--similarity", "kl"
    gausscore("import", "tables", *arguments)  # loads the modules
    tracemalloc.start()
    try:
        assert gausscore("import", "tables", *arguments).status == 0
        assert tracemalloc.get_traced_memory()[1] < table.nbytes
    finally:
        tracemalloc.stop()


def test_a_wrong_choice_of_tensors_is_explained(run):
    own = {"net.mu": np.zeros((3, 2)), "ema.mu": np.zeros((3, 2)), "spread": -np.ones((3, 2))}
    assert "choose with --entity-mean. The tensors are 'net.mu' (3, 2), 'ema.mu' (3, 2), 'spread'" in run(**own).error
    assert "'mu' could be 'net.mu' (3, 2), 'ema.mu' (3, 2)" in run("--entity-mean", "mu").error
    mean = "--entity-mean", "ema.mu"
    assert "--entity-variance or --entity-log-variance or --entity-std" in run(*mean).error
    assert "name them with --entity-log-variance" in run(*mean, "--entity-variance", "spread").error
    assert "standard deviations must not be negative" in run(*mean, "--entity-std", "spread").error
    assert "give only one" in run(*mean, "--entity-variance", "spread", "--entity-std", "spread").error
    assert "named relation_mean" in run(*mean, "--entity-log-variance", "spread", "--relation-std", "spread").error
    assert "note: left out 'net.mu' (3, 2)" in run(*mean, "--entity-log-variance", "spread").err
