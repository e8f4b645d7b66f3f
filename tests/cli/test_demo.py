"""`gausscore demo`: its facts, its fitting and its output."""

import numpy as np
import pytest

from gausscore_server.cli.demo import atlas, fitting
from tests.commands import gausscore


def test_the_demo_answers_held_out_questions_rightly_and_saves_the_same_model(tmp_path):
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


def test_fitting_twice_gives_the_same_model():
    first, second = (fitting.fit(np.array([[0, 0, 1], [1, 1, 2]]))[0] for _ in range(2))
    assert np.array_equal(first.mean, second.mean) and np.array_equal(first.spread, second.spread)


def test_the_gradient_is_that_of_torchs_kl_divergence():
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    weights, truth = random.normal(0, 0.5, (2, 5 + 2, 3)), (random.random((2, 5, 5)) < 0.3).astype(float)

    leaf = torch.tensor(weights, requires_grad=True)
    mean, variance = leaf[0], leaf[1].exp()
    pairs = torch.distributions.Normal(mean[:5, None] - mean[:5], (variance[:5, None] + variance[:5]).sqrt())
    relations = torch.distributions.Normal(mean[5:, None, None], variance[5:, None, None].sqrt())
    scores = -torch.distributions.kl_divergence(pairs, relations).sum(-1)
    (-(scores.log_softmax(1) + scores.log_softmax(2)) * torch.tensor(truth)).sum().backward()

    assert fitting.gradient(weights, truth) == pytest.approx(leaf.grad.numpy())
