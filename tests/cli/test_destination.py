"""No command replaces a file that is not its own to replace, or leaves half of one."""

import errno
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from gausscore import FailedPrecondition, InvalidArgument
from gausscore_server.cli.destination import ModelOutput, Output, RepeatableOutput
from tests.commands import gausscore


@pytest.fixture
def import_to(tmp_path):
    def import_to(out, *options, mean=0.0):
        np.savez(tmp_path / "in.npz", entity_mean=np.full((2, 2), mean), entity_variance=np.ones(2))
        return gausscore("import", "tables", tmp_path / "in.npz", out, "--similarity", "kl", *options)

    return import_to


def test_an_import_replaces_a_model_and_says_which(tmp_path, import_to):
    out = tmp_path / "m.safetensors"
    first, second = import_to(out, "--json"), import_to(out, "--json", mean=1.0)
    assert not first.err and second.json["version"] != first.json["version"]
    assert f"replaced the model in {out}, version {first.json['version']}" in second.err


def test_an_import_replaces_no_other_file_unless_asked(tmp_path, import_to, write):
    save_file({"weight": np.ones(2)}, tmp_path / "weights.safetensors")
    for path in (write("notes.txt", "mine"), tmp_path / "weights.safetensors"):
        before = path.read_bytes()
        assert "already exists, and is not a gausscore model" in import_to(path).error
        assert path.read_bytes() == before
        assert f"replaced {path}" in import_to(path, "--overwrite").err
        assert path.read_bytes() != before
    assert import_to(write("from-mktemp", "")).status == 0


def test_the_demo_does_not_replace_a_model(tmp_path, import_to):
    import_to(out := tmp_path / "m.safetensors")
    before = out.read_bytes()
    assert "already exists" in gausscore("demo", "--save", out).error
    assert out.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "m.safetensors"]


def test_ranks_replace_a_file_only_when_asked(line, write):
    arguments = "evaluate", *line, "--test", write("test.txt", "a next c\n"), "--ranks", (out := write("r.csv", "mine"))
    assert "already exists" in gausscore(*arguments).error
    assert out.read_text() == "mine"
    assert f"replaced {out}" in gausscore(*arguments, "--overwrite").err
    assert out.read_text().startswith("head,relation,tail")


def test_writing_the_same_bytes_again_is_no_error_for_a_repeatable_output(write):
    with RepeatableOutput(out := write("out", "same")).writing() as path:
        path.write_text("same")
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("hard_links", [True, False])
@pytest.mark.parametrize("kind", [Output, ModelOutput])
def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_result(tmp_path, monkeypatch, kind, hard_links):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    output = kind(tmp_path / "out")

    def write_both():
        with output.writing() as path:
            path.write_text("ours")
            output.path.write_text("theirs")

    with pytest.raises(InvalidArgument, match="appeared while this command ran") as refusal:
        write_both()
    assert output.path.read_text() == "theirs"
    (kept,) = set(tmp_path.iterdir()) - {output.path}
    assert kept.read_text() == "ours" and str(kept) in str(refusal.value)

    with kind(tmp_path / "free").writing() as path:
        path.write_text("ours")
    assert (tmp_path / "free").read_text() == "ours"


def test_a_full_disk_leaves_the_old_file_and_no_part_of_the_new(write):
    out = write("out", "old")

    def fill():
        with Output(out, overwrite=True).writing() as path:
            path.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(FailedPrecondition, match=f"cannot write {out}: No space left"):
        fill()
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "old"
