"""The examples, run briefly."""

import re

import numpy as np
import pytest
from pykeen.datasets import UMLS
from pykeen.evaluation import RankBasedEvaluator
from safetensors.numpy import load_file

from examples import pykeen_pipeline, train_kg2e
from gausscore import Gaussian


@pytest.mark.parametrize("similarity", ["kl", "expected_likelihood"])
def test_the_pytorch_loop_learns_and_saves_the_tables_that_it_tested(server, client, tmp_path, capsys, similarity):
    data, saved = UMLS(), tmp_path / "tables.safetensors"
    splits = {"train": data.training.triples, "valid": data.validation.triples, "test": data.testing.triples}
    for name, triples in splits.items():
        np.savetxt(tmp_path / f"{name}.txt", triples, fmt="%s", delimiter="\t")
    options = ["--similarity", similarity, "--epochs", "3", "--dimension", "16", "--batch", "512", "--save", str(saved)]
    train_kg2e.main([str(tmp_path), *options, *(["--server", server.target] if similarity == "kl" else [])])
    *validations, test = map(float, re.findall(r"MRR ([\d.]+)", capsys.readouterr().out))
    assert len(validations) == 3
    assert validations[-1] > max(validations[0], 0.2)  # chance gives about 0.05

    tables = load_file(saved)
    model = client.put_model(
        "example",
        entities=Gaussian(tables["entity_mean"], tables["entity_variance"]),
        relations=Gaussian(tables["relation_mean"], tables["relation_variance"]),
        similarity=similarity,
        entity_labels=sorted(data.entity_to_id),
        relation_labels=sorted(data.relation_to_id),
        temporary=True,
    )
    report = model.evaluate(splits["test"], known=[splits["train"], splits["valid"]])
    assert report.both.mrr == pytest.approx(test, abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*(always shuffled|pin_memory|cannot be hashed)")
def test_the_pipeline_validates_for_early_stopping_and_reports_pykeens_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr("pykeen.stoppers.early_stopping.PYKEEN_CHECKPOINTS", tmp_path)
    result, data = pykeen_pipeline.main(["--epochs", "2", "--frequency", "1"]), UMLS()
    assert len(result.stopper.results) == 2
    known = [data.training.mapped_triples, data.validation.mapped_triples]
    theirs = RankBasedEvaluator().evaluate(
        result.model, data.testing.mapped_triples, batch_size=64, additional_filter_triples=known, use_tqdm=False
    )
    assert result.get_metric("mrr") == pytest.approx(theirs.get_metric("mrr"), abs=1e-3)
