"""The examples, run briefly."""

import pytest
from pykeen.datasets import UMLS
from pykeen.evaluation import RankBasedEvaluator

from examples import pykeen_pipeline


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
