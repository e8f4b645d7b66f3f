"""`gausscore demo`: its facts and its output."""

from gausscore_server.cli import atlas
from tests.commands import gausscore


def test_the_demo_answers_held_out_queries_rightly_and_saves_the_same_model(tmp_path):
    outcome = gausscore("demo", "--device", "cpu", "--save", tmp_path / "atlas.safetensors")
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    for answer in ("country of Lyon France", "language of Salzburg German", "continent of Auckland Oceania"):
        assert any(row.startswith(answer) for row in rows)
    assert "tail 1.0000 1.0000 1.0000 1.0000 1.0 1.0000" in rows

    saved = gausscore(
        "predict", tmp_path / "atlas.safetensors", "--head", "Lyon", "--relation", "country", "--json"
    ).json
    assert saved["answers"][0]["label"] == "France"
    assert saved["version"] in outcome.out


def test_no_held_out_fact_is_learned():
    learned, held_out = atlas.facts()
    assert ("Lyon", "country", "France") in held_out
    assert not set(learned) & set(held_out)
