"""The drop-in evaluator against PyKEEN's own, on graphs that PyKEEN bundles."""

import copy
import json
import pickle

import pytest
from pykeen.datasets import Nations
from pykeen.evaluation import LCWAEvaluationLoop, RankBasedEvaluator
from pykeen.hpo import hpo_pipeline
from pykeen.models import KG2E, TransE
from pykeen.training import SLCWATrainingLoop

import gausscore
from gausscore.pykeen import Evaluator, _contents

pytestmark = pytest.mark.filterwarnings("ignore:.*(always shuffled|pin_memory|cannot be hashed|metric result class)")


def trained(similarity="kl", exact=True, inverse=False):
    data = Nations(create_inverse_triples=inverse)
    model = KG2E(
        triples_factory=data.training,
        embedding_dim=8,
        dist_similarity=similarity,
        dist_similarity_kwargs={"exact": exact},
        random_seed=0,
    )
    loop = SLCWATrainingLoop(model=model, triples_factory=data.training, optimizer_kwargs={"lr": 0.05})
    loop.train(data.training, num_epochs=1, batch_size=512, use_tqdm=False)
    return model, data


@pytest.fixture(scope="module")
def nations():
    return trained()


def assert_same_metrics(evaluator, model, triples, **options):
    ours, theirs = (
        each.evaluate(model, triples, batch_size=256, use_tqdm=False, **options).to_flat_dict()
        for each in (evaluator, RankBasedEvaluator())
    )
    assert ours == pytest.approx(theirs, rel=1e-6, nan_ok=True)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("similarity", ["kl", "el"])
def test_every_kind_of_kg2e_gets_pykeens_own_metrics(client, similarity, exact, inverse):
    model, data = trained(similarity, exact, inverse)
    known = [data.training.mapped_triples, data.validation.mapped_triples]
    assert_same_metrics(Evaluator(client), model, data.testing.mapped_triples, additional_filter_triples=known)


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["tail"]},
        {"targets": ("head",), "slice_size": 5, "tqdm_kwargs": {"leave": False}},
        {"restrict_entities_to": [0, 2, 3, 5, 7, 8, 12, 13], "pre_filtered_triples": False},
        {"restrict_relations_to": range(0, 55, 2), "pre_filtered_triples": False},
        {"restrict_relations_to": [0], "do_time_consuming_checks": False},
        {"additional_filter_triples": None},
    ],
    ids=lambda options: "+".join(options),
)
def test_options_mean_what_they_mean_to_pykeen_on_an_embedded_server(nations, options):
    model, data = nations
    options = {"additional_filter_triples": data.training.mapped_triples, **options}
    assert_same_metrics(Evaluator(), model, data.testing.mapped_triples, **options)


def test_one_evaluator_follows_the_weights_and_the_filter_and_outlasts_its_model(server, client, nations):
    (model, data), evaluator = copy.deepcopy(nations), Evaluator(server.target)
    train, valid, test = (split.mapped_triples for split in (data.training, data.validation, data.testing))
    before = {info.name for info in client.models()}
    for step, known in enumerate([train, train, [train, valid], [], train]):
        model.entity_representations[0]._embeddings.weight.data.mul_(1.2)
        assert_same_metrics(evaluator, model, test, additional_filter_triples=known)
        (held,) = (info for info in client.models() if info.name not in before)
        assert held.storage == "temporary"
        if step == 0:
            client.delete_model(held.name)
    assert copy.deepcopy(evaluator)._remote.name != held.name
    evaluator.close()
    assert {info.name for info in client.models()} <= before


def test_without_filtering_every_entity_is_a_candidate(client, nations):
    model, data = nations
    evaluator, triples = Evaluator(client, filtered=False, clear_on_finalize=False), data.testing.mapped_triples
    scores = model.predict_t(triples[:, :2])
    expected = 1 + (scores > scores.gather(1, triples[:, 2:])).sum(1)
    evaluator.evaluate(model, triples, additional_filter_triples=data.training.mapped_triples)
    assert evaluator.ranks["tail", "optimistic"][0].tolist() == expected.tolist()
    assert set(evaluator.num_candidates["head"][0]) == {data.num_entities}


@pytest.mark.parametrize("given", ["class", "instance"])
def test_the_best_pipeline_of_a_search_is_replicated_on_the_same_server(server, tmp_path, given):
    evaluator = {"evaluator": Evaluator(server.target)}
    if given == "class":
        evaluator = {"evaluator": Evaluator, "evaluator_kwargs": {"server": server.target}}
    before = server.metric("gausscore_calls_total", method="Evaluate")
    search = hpo_pipeline(
        dataset="nations",
        model="KG2E",
        model_kwargs={"embedding_dim": 4},
        negative_sampler_kwargs={"num_negs_per_pos": 1},
        training_kwargs={"num_epochs": 1, "batch_size": 2048, "use_tqdm": False},
        n_trials=1,
        **evaluator,
    )
    search.save_to_directory(tmp_path)
    search.replicate_best_pipeline(directory=tmp_path / "again", replicates=1, save_replicates=False)
    assert server.metric("gausscore_calls_total", method="Evaluate") == before + 2
    saved = json.loads((tmp_path / "best_pipeline" / "pipeline_config.json").read_text())
    assert saved["pipeline"]["evaluator"].startswith("gausscore")


def test_a_pickled_evaluator_keeps_its_server_and_its_options(server):
    copied = pickle.loads(pickle.dumps(Evaluator(server.target, filtered=False)))
    assert (copied._remote.client.target, copied.filtered) == (server.target, False)


def test_what_it_cannot_rank_as_pykeen_would_is_refused(client, nations):
    class Rescored(KG2E):
        def score_t(self, *arguments, **options):
            return -super().score_t(*arguments, **options)

    (model, data), evaluator = nations, Evaluator(client)
    triples = data.testing.mapped_triples
    for kind in (TransE, Rescored):
        with pytest.raises(gausscore.InvalidArgument, match=f"the model is a {kind.__name__}.*RankBasedEvaluator"):
            evaluator.evaluate(kind(triples_factory=data.training, random_seed=0), triples)
    with pytest.raises(ValueError, match="lie outside restrict_entities_to"):
        evaluator.evaluate(model, triples, restrict_entities_to={0, 1})
    with pytest.raises(gausscore.InvalidArgument, match="'head', 'tail' or both"):
        evaluator.evaluate(model, triples, targets=["relation"])


def test_relation_prediction_gives_the_ranks_of_pykeens_evaluation_loop(client, nations):
    model, data = nations
    known = [data.training.mapped_triples, data.validation.mapped_triples]
    loop = LCWAEvaluationLoop(data.testing, model=model, targets=["relation"], additional_filter_triples=known)
    theirs = loop.evaluate(batch_size=256, use_tqdm=False).get_metric
    served = client.put_model("nations", **_contents(model))
    ours = served.evaluate(data.testing.mapped_triples, known=known, side="relation").relation
    assert (ours.mrr, ours.mean_rank) == pytest.approx((theirs("both.realistic.mrr"), theirs("both.realistic.mr")))
