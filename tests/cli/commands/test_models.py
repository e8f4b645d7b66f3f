"""`gausscore models`, and the connection options that all commands share."""

import shutil
from pathlib import Path

import pytest

from tests.commands import gausscore
from tests.servers import Server


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copy(Path(__file__).parents[2] / "models" / "format_1.safetensors", folder / "good.safetensors")
    (folder / "bad.safetensors").write_text("junk")
    with Server(folder, "--query-token", "open-sesame-0123456789") as server:
        yield "models", "--server", server.target


def test_models_lists_what_is_served_and_what_was_refused(guarded, monkeypatch):
    monkeypatch.setenv("GAUSSCORE_TOKEN", "open-sesame-0123456789")
    listing = gausscore(*guarded, "--json").json
    assert [(model["name"], model["entities"]) for model in listing["models"]] == [("good", 3)]
    assert "not a whole .safetensors file" in listing["refused"]["bad"]
    table = gausscore(*guarded).out
    assert "expected_likelihood, inexact, scale -2, inverse relations" in table and "Refused bad: " in table


def test_a_token_file_wins_over_the_variable(guarded, write, monkeypatch):
    monkeypatch.setenv("GAUSSCORE_TOKEN", "wrong")
    assert "token" in gausscore(*guarded).error
    assert gausscore(*guarded, "--token-file", write("token", "open-sesame-0123456789\n")).status == 0
    assert "must hold one token" in gausscore(*guarded, "--token-file", write("token", "\n")).error


def test_an_unreadable_tls_file_is_named(guarded, tmp_path):
    assert "absent.pem" in gausscore(*guarded, "--tls-ca", tmp_path / "absent.pem").error
