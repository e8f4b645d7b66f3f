"""`gausscore train`, to a file and to a server."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest

from gausscore import TrainerInfo, TrainerSettings
from gausscore_server.cli.training.loop import Schedule
from tests.commands import gausscore
from tests.servers import COMMAND


@pytest.fixture
def files(write):
    """The splits of a graph of 12 families of 6, in which everyone is kin to the rest of the family."""
    pairs = [(f, a, b) for f in range(12) for a in range(6) for b in range(6) if a != b]
    lines = np.random.default_rng(0).permutation([f"p{f}.{a}\tkin\tp{f}.{b}\n" for f, a, b in pairs])
    strangers = "p0.0\tkin\tstranger\np0.0\tknows\tp0.1\n"
    texts = {"train": "".join(lines[60:]), "valid": "".join(lines[:30]), "test": "".join(lines[30:60]) + strangers}
    return {name: write(f"{name}.txt", text) for name, text in texts.items()}


def test_the_file_is_the_best_snapshot_and_unseen_test_triples_are_misses(files, tmp_path):
    out = tmp_path / "kin.safetensors"
    options = "--valid", files["valid"], "--test", files["test"], "--device", "cpu", "--json"
    result = gausscore("train", files["train"], out, *options).json
    assert (result["entities"], result["relations"], result["known_triples"]) == (72, 1, 300)
    assert {path.name for path in tmp_path.iterdir()} == {"kin.safetensors", "train.txt", "valid.txt", "test.txt"}
    assert result["valid"]["mrr"] == max(each.get("valid_mrr", 0) for each in result["history"]) > 0.5

    options = "--test", files["test"], "--known", files["valid"], "--skip-unknown", "--device", "cpu", "--json"
    checked = gausscore("evaluate", out, *options).json
    assert checked["version"] == result["version"]
    assert (result["test"]["triples"], result["test"]["unseen"]) == (32, 2)
    assert result["test"]["mrr"] == pytest.approx(checked["both"]["mrr"] * 30 / 32)
    assert result["test"]["hits"]["10"] == pytest.approx(checked["both"]["hits"]["10"] * 30 / 32)


def test_on_a_server_it_stops_early_and_publishes_the_model_under_its_name(files, server, client):
    options = "--valid", files["valid"], "--test", files["test"], "--learning-rate", 0, "--epochs", 500, "--patience", 2
    before = {each.name for each in client.models()}
    outcome = gausscore("train", files["train"], "kin", "--server", server.target, *options)
    assert {each.name for each in client.models()} - before == {"kin"}
    assert "Trained for 4 epochs" in outcome.out and "stopped early" in outcome.out
    assert "Counted as misses: 2 test triples" in outcome.out and "epoch 2/500: loss" in outcome.err
    assert client.model("kin").info().version in outcome.out
    client.delete_model("kin")


def test_without_validation_it_keeps_the_last_epoch_and_fixed_variances_are_all_equal(files, server, client):
    options = "--fixed-variance", "--epochs", 3, "--negatives", "all", "--dimension", 5, "--own-negatives", "--json"
    result = gausscore("train", files["train"], "transe", "--server", server.target, *options).json
    assert (result["epochs"], result["stopped"], result["valid"]) == (3, "finished", None)
    assert (result["settings"]["shared_negatives"], result["settings"]["inverse_relations"]) == (False, True)
    entities = client.model("transe").read().entities
    assert entities.mean.shape == (72, 5) and len(np.unique(entities.spread)) == 1
    client.delete_model("transe")


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_its_best_model_and_spares_an_earlier_one(files, server, client, sign):
    earlier = gausscore("train", files["train"], "cut", "--server", server.target, "--epochs", 1, "--json").json
    options = "--valid", files["valid"], "--epochs", 10**6, "--patience", 10**6, "--server", server.target, "--json"
    with subprocess.Popen(
        [*COMMAND, "train", files["train"], "cut", *map(str, options)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert any("validation MRR" in line for line in process.stderr)
            process.send_signal(sign)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    result = json.loads(out)
    assert process.returncode == 1 and err.endswith("error: interrupted; the best model so far is cut.interrupted\n")
    assert result["stopped"] == "interrupted" and result["best_epoch"]
    for name, version in (("cut", earlier["version"]), ("cut.interrupted", result["version"])):
        client.delete_model(name, version)


def test_sigterm_before_training_leaves_no_file_behind(tmp_path):
    os.mkfifo(pipe := tmp_path / "triples")
    command = [*COMMAND, "train", pipe, tmp_path / "kin.safetensors", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        with pipe.open("w"):  # this waits until the command reads
            process.terminate()
        assert process.communicate()[1].endswith("error: interrupted\n")
    assert (process.returncode, list(tmp_path.iterdir())) == (1, [pipe])


def test_a_failure_names_its_cause_and_writes_nothing(files, write, tmp_path, server):
    train, before = files["train"], {*files.values(), write("empty.txt", ""), write("other.txt", "p0.0\tkin\tc\n")}
    out = tmp_path / "out.safetensors"
    remote = "failed", "--server", server.target
    for arguments, message in (
        ((train, out, "--learning-rate", 1e30, "--device", "cpu"), "training diverged at step 1"),
        ((train, files["valid"]), "is not a gausscore model"),
        ((train, out, "--negatives", "some"), "--negatives is 'some'"),
        ((train, out, "--patience", 3), "--patience needs --valid"),
        ((tmp_path / "empty.txt", *remote), "has no triples"),
        ((train, *remote, "--valid", tmp_path / "other.txt"), "has an entity or a relation that"),
        ((train, out, *remote[1:]), "cannot name a model"),
    ):
        assert message in gausscore("train", *arguments).error
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("entities", "triples"), [(40_000, 90_000), (10**6, 10**6), (10**6, 10**7)])
def test_validation_ranks_fewer_candidates_than_training_costs(entities, triples):
    settings = TrainerSettings(64, "kl", True, False, "infonce", 8, 1024, 128, True, 0.1, 0, 20, 0)
    schedule = Schedule.of(TrainerInfo("", settings, entities, 10, triples, 0, 0, 0, "cpu", 60), 100_000, None)
    assert schedule.triples * entities <= 4 * schedule.every * triples * 128
    assert schedule.triples >= 500 and schedule.every <= 5
