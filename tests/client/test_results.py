"""Results survive pickling and copying whole, and show what a reader needs to judge them."""

import copy
import pickle

import numpy as np
import pytest

from gausscore import Gaussian
from gausscore.results import ModelList
from tests.graphs import Graph

RESULTS = {
    "scores": lambda client, model: model.score([0, 1], 0, [2, 3]),
    "one score": lambda client, model: model.score(0, 0, 1),
    "a slice of scores": lambda client, model: model.score(0, 0, [1, 2, 3])[::2],
    "score lists": lambda client, model: model.score_candidates(heads=[0, 1], relations=0, candidates=[[1], [2, 3]]),
    "top k": lambda client, model: model.top_k(heads=[0, 1], relations=0, k=2),
    "report": lambda client, model: model.evaluate([[0, 0, 1], [2, 1, 3]], by_relation=True, bootstrap=5),
    "info": lambda client, model: model.info(),
    "contents": lambda client, model: model.read(),
    "embeddings": lambda client, model: model.embeddings(entities=[1]),
    "models": lambda client, model: client.models(),
}


@pytest.fixture(scope="module")
def model(client):
    return Graph.random(labelled=True).put(client, "results")


def whole(value):
    """Everything that a value holds, as plain data that compares by content."""
    if isinstance(value, Gaussian):
        return whole([value.mean, value.spread, value.spread_name])
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.tolist(), whole(getattr(value, "__dict__", {}))
    items = [whole(each) for each in value] if isinstance(value, list) else None
    return (type(value), items, whole(vars(value))) if hasattr(value, "__dict__") else items or value


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_is_pickled_and_copied_whole(client, model, name):
    result = RESULTS[name](client, model)
    pickled = [pickle.loads(pickle.dumps(result, protocol)) for protocol in (2, 4, 5)]
    for other in (*pickled, copy.copy(result), copy.deepcopy(result)):
        assert whole(other) == whole(result)


def test_a_list_of_models_shows_the_files_that_were_refused():
    models = ModelList()
    models.problems = {"kg": "it is damaged"}
    assert "'kg': 'it is damaged'" in repr(models)
