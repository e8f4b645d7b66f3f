"""Training through a real server and both clients."""

import asyncio
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gausscore
from gausscore import FailedPrecondition, InvalidArgument
from tests.callers import eventually
from tests.servers import Server


def ring(count=60):
    """Entities in a circle. Relation r leads r + 1 places on."""
    heads, relations = np.tile(np.arange(count), 3), np.arange(3).repeat(count)
    return np.column_stack([heads, relations, (heads + relations + 1) % count])


def named(ids):
    return np.char.add([["é", "r", "é"]], ids.astype(str)).astype(object)


def trained(client, triples, epochs=2, **settings):
    with client.trainer(triples, **{"dimension": 8, **settings}) as trainer:
        for _ in range(epochs):
            trainer.epoch()
        return trainer.snapshot()


def snapshots(client):
    return {each.name for each in client.models() if each.name.startswith("snapshot-")}


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A server with one thread for its kernels, tokens, a folder and tight limits."""
    options = "--max-trainers", 2, "--lease-seconds", 2, "--query-token", "query-token", "--admin-token", "admin-token"
    folder = tmp_path_factory.mktemp("models")
    with Server(folder, *options, env={"LOKY_MAX_CPU_COUNT": "1"}) as server:
        server.folder = folder
        yield server


def test_labelled_triples_become_a_served_model_that_has_learned_them(client):
    triples, seen = named(ring()), []
    with client.trainer(triples, epochs=40) as trainer:
        results = [trainer.epoch(on_progress=lambda *news: seen.append(news)) for _ in range(trainer.settings.epochs)]
        model, info = trainer.publish("ring"), trainer.info()
    assert results[-1].loss < results[0].loss and results[-1].metrics.rows == 360 and seen[-1] == (180, 180)
    assert (info.entities, info.relations, info.triples, info.epochs) == (60, 3, 180, 40)
    assert info.steps == results[-1].steps and info.settings == trainer.settings
    assert (model.storage, model.info().known_triples) == ("memory", 180)
    assert model.evaluate(triples).both.hits[3] > 0.8
    client.delete_model("ring")


def test_a_step_has_the_loss_that_the_snapshot_before_it_gives(client):
    batch, wrong = named(ring()[:5]), np.array([f"é{i}" for i in range(20, 30)], object)
    with client.trainer(named(ring()), dimension=8, temperature=2.0, loss="infonce") as trainer:
        before = trainer.snapshot()
        result = trainer.step(batch, tail_negatives=wrong)
        assert trainer.snapshot().version != before.version
    scores = before.score(batch[:, :1], batch[:, 1:2], np.column_stack([batch[:, 2], np.tile(wrong, (5, 1))])) / 2
    assert_allclose(result.loss, np.mean(np.logaddexp.reduce(scores, axis=1) - scores[:, 0]), rtol=1e-4)
    assert (result.steps, result.metrics.rows, result.metrics.negatives) == (1, 5, 50)


def test_ids_labels_frames_and_the_asyncio_client_give_one_version(server, client):
    ids = np.array([[0, 0, 1], [1, 1, 2], [3, 0, 2], [2, 2, 4]] * 2000)  # enough labels to travel as bytes
    labels = {"entity_labels": [f"é{i}" for i in range(5)], "relation_labels": ["r0", "r1", "r2"]}
    frame = pd.DataFrame(named(ids)[:, ::-1], columns=["tail", "relation", "head"])

    async def awaited():
        async with gausscore.AsyncClient(server.target) as other:
            async with other.trainer(named(ids), dimension=8) as trainer:
                await asyncio.gather(trainer.epoch(), trainer.epoch())  # they take turns
                version = (await trainer.snapshot()).version
            trainer = await other.trainer(ids)
            assert (await trainer.step(ids[:3])).steps == 1
            await trainer.close()
            return version

    versions = {trained(client, ids, **labels).version, trained(client, frame).version, asyncio.run(awaited())}
    assert len(versions) == 1


@pytest.mark.parametrize("settings", [{"negatives": 64}, {"negatives": "all"}, {"shared_negatives": False}])
def test_a_seed_gives_the_same_version_at_any_number_of_threads(client, strict, settings):
    triples, settings = ring(700), {"dimension": 64, "batch": 700, "epochs": 1, **settings}
    with strict.client(token="admin-token") as single:
        version = trained(single, triples, seed=7, **settings).version
    assert trained(client, triples, seed=7, **settings).version == version
    assert trained(client, triples, seed=8, **settings).version != version


def test_the_resolved_settings_repeat_a_run(client):
    with client.trainer(ring(), negatives="all", seed=2**64 - 1) as trainer:
        settings, version = trainer.settings, trainer.snapshot().version
    with client.trainer(ring(), **vars(settings)) as trainer:
        assert (trainer.settings, trainer.snapshot().version) == (settings, version)
    assert (settings.negatives, settings.seed, settings.similarity) == ("all", 2**64 - 1, "kl")


def test_training_goes_on_from_a_model_with_new_rows_for_new_labels(client):
    start = trained(client, named(ring()))
    with client.trainer([["é3", "new", "Ω"], ["Ω", "r1", "e\N{COMBINING ACUTE ACCENT}4"]], start=start) as trainer:
        old, new = start.read(), trainer.snapshot().read()
    assert new.entity_labels == [*old.entity_labels, "Ω"] and new.relation_labels == [*old.relation_labels, "new"]
    assert_array_equal(new.entities.mean[:60], old.entities.mean)
    assert_array_equal(new.relations.spread[:6], old.relations.spread)
    assert len(new.known) == 182
    with pytest.raises(InvalidArgument, match=r"triples\[0, 2\] is 60; there are 60 entity labels"):
        client.trainer([[0, 0, 60]], start=start)


@pytest.mark.parametrize("negatives", [7, "all"])
def test_removed_entities_are_never_negatives_and_stay_removed(client, negatives):
    kept = trained(client, named(ring()))
    start = client.model(kept.name)
    start.update(remove=[f"é{i}" for i in range(1, 60)])
    with client.trainer([["é0", "r0", "Ω"]], start=start, negatives=negatives, batch=1) as trainer:
        # Only two entities are left, so each of the two queries has one possible negative: its own entity.
        before = trainer.snapshot()
        tail = before.score("é0", "r0", "é0")
        (head,) = before.top_k(tails=["Ω"], relations=["r0"], k=1, candidates=["Ω"]).scores[0]
        seen = trainer.epoch().metrics.mean_negative_score
        assert min(tail, head) - 1e-3 <= seen <= max(tail, head) + 1e-3
        model = trainer.publish("fewer", trainer.snapshot())
        assert sorted(model.top_k(heads=["Ω"], relations=["r1"], k=99).labels[0]) == ["é0", "Ω"]
        for arguments in ({"batch": [[0, 0, 5]]}, {"batch": [[0, 0, 60]], "head_negatives": [5]}):
            with pytest.raises(InvalidArgument, match="is 5, which was removed"):
                trainer.step(**arguments)
    client.delete_model("fewer")
    for triple in (["é0", "r0", "é5"], [0, 0, 5]):
        with pytest.raises(InvalidArgument, match=r"triples\[0, 2\] is '?é?5'?, which was removed"):
            client.trainer([triple], start=start)


def test_snapshots_stay_only_while_a_handle_refers_to_them(client):
    gc.collect()
    with client.trainer(ring(), dimension=4) as trainer:
        kept = trainer.snapshot().update(known=[[0, 0, 30]])
        others = snapshots(client) - {kept.name}
        pickle.loads(pickle.dumps(kept))  # a copy that is dropped releases nothing
        for _ in range(5):
            trainer.epoch()
            trainer.snapshot().info()
            assert len(snapshots(client) - others) == 2
        assert trainer.publish("earlier", kept).version == kept.version
        trainer.snapshot("named")
    assert snapshots(client) - others == {kept.name}
    assert client.model("named").info().storage == "temporary"
    for name in ("earlier", "named"):
        client.delete_model(name)


def test_divergence_names_its_step_and_publishes_nothing(client):
    with client.trainer(ring(), learning_rate=1e30) as trainer:
        for call in (trainer.epoch, trainer.snapshot, lambda: trainer.publish("diverged")):
            with pytest.raises(FailedPrecondition, match="diverged at step 1:"):
                call()
    assert "diverged" not in {each.name for each in client.models()}


def test_a_long_epoch_lets_queries_through_and_ends_when_its_trainer_is_closed(server, client):
    model, running, before = trained(client, ring()), threading.Event(), server.metric("gausscore_trainers")
    triples = np.random.default_rng(0).integers([20_000, 3, 20_000], size=(400_000, 3))
    trainer = client.trainer(triples, dimension=16, negatives="all", batch=64)
    steps = server.metric("gausscore_training_steps_total")
    with ThreadPoolExecutor(1) as pool:
        epoch = pool.submit(trainer.epoch, on_progress=lambda done, _: done and running.set())
        assert running.wait(60)
        assert len(model.top_k(heads=[0], relations=[0], k=3).ids[0]) == 3
        assert server.metric("gausscore_training_steps_total") > steps
        assert server.metric("gausscore_trainer_bytes") >= trainer.info().bytes > 20_000 * 16 * 24
        trainer.close()
        with pytest.raises(gausscore.Cancelled, match="was closed during this call"):
            epoch.result()
    assert server.metric("gausscore_trainers") <= before
    with pytest.raises(FailedPrecondition, match="the trainer is closed"):
        trainer.epoch()


def test_trainers_need_the_admin_role_are_limited_and_end_with_their_leases(strict):
    with strict.client(token="query-token") as reader, pytest.raises(gausscore.PermissionDenied):
        reader.trainer(ring())
    with strict.client(token="admin-token") as client, client.trainer(ring(), dimension=4) as kept:
        with strict.client(token="admin-token") as leaving:
            abandoned = leaving.trainer(ring(), dimension=4)
            with pytest.raises(gausscore.ResourceExhausted, match="--max-trainers"):
                client.trainer(ring())
        eventually(lambda: strict.metric("gausscore_trainers") == 1)
        assert abandoned.name != kept.name and kept.publish("kept").storage == "disk"
    assert (strict.folder / "kept.safetensors").exists()


@pytest.mark.parametrize(
    ("triples", "options", "error", "message"),
    [
        ([], {}, InvalidArgument, "triples is empty"),
        ([0, 0, 1], {}, InvalidArgument, r"triples has shape \(3,\)"),
        ([[0, 0, -1]], {}, InvalidArgument, r"triples\[0, 2\] is -1; ids number a table's rows, from 0"),
        ([[0, 0, 2**40]], {}, InvalidArgument, r"triples\[0, 2\] is 1099511627776; ids number"),
        ([[0, 0, 2 * 10**9]], {}, gausscore.ResourceExhausted, "a trainer of 2,000,000,001 entities"),
        ([["a", "r", "bb"]], {"entity_labels": ["a", "b"]}, InvalidArgument, r"triples\[0, 2\] is 'bb'"),
        (ring(), {"dimension": 0}, InvalidArgument, "dimension is 0"),
        (ring(), {"negatives": "most"}, InvalidArgument, "negatives is 'most'; it must be a whole number, or"),
        (ring(), {"similarity": "wasserstein"}, InvalidArgument, "training takes kl or"),
        (ring(), {"similarity": "KL"}, InvalidArgument, "training takes kl or expected_likelihood$"),
        (ring(), {"start": "name"}, InvalidArgument, "start must be a handle"),
    ],
)
def test_a_bad_graph_or_setting_is_named(client, triples, options, error, message):
    with pytest.raises(error, match=message):
        client.trainer(triples, **options)


def test_a_bad_batch_is_named_and_changes_nothing(client):
    with client.trainer(named(ring()), dimension=4) as trainer:
        for batch, negatives, message in (
            ([["é1", "r9", "é2"]], None, r"batch\[0, 1\] is 'r9'"),
            ([[0, 0, 60]], None, r"batch\[0, 2\] is 60"),
            ([[0, 0, 1]], ["nobody"], r"head_negatives\[0\] is 'nobody'"),
            ([[0, 0, 1]], [[1], [2]], r"head_negatives has shape \(2, 1\)"),
        ):
            with pytest.raises(InvalidArgument, match=message):
                trainer.step(batch, head_negatives=negatives)
        assert trainer.info().steps == 0


def test_a_cuda_server_trains_and_serves_nearly_the_same_model(cuda_client, client):
    expected, found = (trained(each, ring(4), 1, batch=12, dimension=4).read() for each in (client, cuda_client))
    assert_allclose(found.entities.mean, expected.entities.mean, atol=1e-3)
    assert_allclose(found.relations.spread, expected.relations.spread, atol=1e-3)
