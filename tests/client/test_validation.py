"""Background validation, checked against plain uploads of the same weights."""

import contextlib
import gc
import pickle
import threading
import time
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import gausscore
from gausscore import Gaussian, Validator, _leases
from tests import oracle
from tests.callers import eventually
from tests.graphs import Graph

PARTS = ("mean", "variance")


def validator_of(client, graph, triples, **options):
    described = {name: value for name, value in vars(graph).items() if name not in ("entities", "relations")}
    return Validator(client, triples, **described, **options)


def assert_report_is_of(report, graph, client, triples):
    expected = graph.put(client, "plain upload", temporary=True).evaluate(triples)
    assert report.version == expected.version
    np.testing.assert_array_equal(report.both.ranks, expected.both.ranks)


def with_rows(graph, ids, rows):
    table = oracle.rows(graph.entities, np.arange(len(graph.entities.mean)))
    table.mean[ids], table.spread[ids] = rows.mean, rows.variance
    return replace(graph, entities=table)


def names(client):
    return {info.name for info in client.models()}


@contextlib.contextmanager
def held_up(validator):
    """Within the block, the validator's thread starts nothing."""
    release = threading.Event()
    validator._worker.submit(release.wait)
    try:
        yield
    finally:
        release.set()


@pytest.fixture
def sent(client, monkeypatch):
    """The request of each upload that `client` makes."""
    requests, send = [], client._transport.send

    def record(call):
        if call.method.name in ("PutModel", "UpdateModel"):
            requests.append(call.request)
        return send(call)

    monkeypatch.setattr(client._transport, "send", record)
    return requests


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: torch.from_numpy(array).requires_grad_()])
def test_each_report_is_of_its_own_snapshot_while_the_weights_move_on(client, wrap):
    graph = Graph.random(known=30, labelled=True, inverse_relations=True, similarity="expected_likelihood", scale=-2)
    triples, mean = graph.triple_keys(graph.triples(10)), graph.entities.mean
    pending = []
    with validator_of(client, graph, triples) as validator, held_up(validator):
        for _ in range(4):
            report = validator.submit(Gaussian(wrap(mean), wrap(graph.entities.spread)), graph.relations)
            pending.append((report, replace(graph, entities=Gaussian(mean.copy(), graph.entities.spread))))
            mean *= 1.5
        assert not any(report.done() for report, _ in pending)
    for report, then in pending:
        assert_report_is_of(report.result(0), then, client, triples)


@pytest.mark.parametrize(("keep_best", "choose"), [(True, max), (lambda report: -report.both.mrr, min)])
def test_the_best_snapshot_can_be_served_after_the_validator_has_closed(client, keep_best, choose):
    graph, random = Graph.random(known=30, labelled=True), np.random.default_rng(1)
    with validator_of(client, graph, graph.triples(10), keep_best=keep_best) as validator:
        assert validator.best is None
        futures = [validator.submit(graph.entities, graph.relations)]
        futures += [validator.submit_rows(entities=(range(9), oracle.gaussians(random, 9, 5))) for _ in range(4)]
    expected = choose((future.result() for future in futures), key=lambda report: report.both.mrr)
    assert validator.best.report is expected is futures[validator.best.number - 1].result()
    assert client.put_model("best", **vars(validator.best.contents), temporary=True).version == expected.version


def test_labels_and_known_triples_travel_once_and_changed_rows_alone(client, sent):
    graph, random = Graph.random(known=30, labelled=True), np.random.default_rng(1)
    triples, rows = graph.triples(10), oracle.gaussians(random, 2, 5)
    with validator_of(client, graph, triples) as validator:
        validator.submit(graph.entities, graph.relations)
        validator.submit(graph.entities, graph.relations)
        report = validator.submit_rows(entities=(graph.keys([3, 7]), rows))
    for field in ("known", "entity_labels", "relation_labels"):
        assert [request.contents.HasField(field) for request in sent[:2]] == [True, False]
    assert [list(request.entities.gaussians.mean.shape) for request in sent[2:]] == [[2, 5]]
    assert_report_is_of(report.result(), with_rows(graph, [3, 7], rows), client, triples)


def test_a_restarted_server_gets_back_the_tables_with_their_changed_and_added_rows(client, replicas):
    graph, random = Graph.random(known=30, labelled=True), np.random.default_rng(1)
    triples, new = graph.triples(10), oracle.gaussians(random, 1, 5)
    with replicas[0].start().client() as own, validator_of(own, graph, triples) as validator:
        validator.submit(graph.entities, graph.relations)
        validator.submit_rows(entities=(["new"], new), known=[["new", "r0", "é 1"]], add=True).result()
        replicas[0].stop()
        rows = oracle.gaussians(random, 1, 5)
        report = validator.submit_rows(entities=([2], rows))
        graph.entities = Gaussian(*(np.concatenate([getattr(graph.entities, p), getattr(new, p)]) for p in PARTS))
        graph.entity_labels.append("new")
        graph.known = np.concatenate([graph.known, [[12, 0, 1]]])
        replicas[0].start()
        assert_report_is_of(report.result(), with_rows(graph, [2], rows), client, triples)
        assert_report_is_of(validator.submit(graph.entities, graph.relations).result(), graph, client, triples)


def test_hard_negatives_come_from_the_latest_snapshot_even_if_the_server_lost_it(client):
    graphs = [Graph.random(entities=30, known=40), Graph.random(entities=30, known=40)]
    graphs[1].entities = oracle.gaussians(np.random.default_rng(5), 30, 5)
    triples = graphs[0].triples(6)
    expected = graphs[1].put(client, "plain upload", temporary=True).hard_negatives(triples, side="head", k=3)
    with validator_of(client, graphs[0], triples) as validator:
        with pytest.raises(gausscore.FailedPrecondition, match="call submit first"):
            validator.hard_negatives(triples)
        for graph in graphs:
            validator.submit(graph.entities, graph.relations)
        for _ in range(2):
            found = validator.hard_negatives(triples, side="head", k=3)
            assert found.version == expected.version
            np.testing.assert_array_equal(found.ids, expected.ids)
            client.delete_model(validator.model.name)


def test_submit_waits_for_a_slot_when_validations_pile_up(client):
    graph = Graph.random()
    with validator_of(client, graph, graph.triples(3), max_pending=2) as validator, ThreadPoolExecutor(1) as loop:
        with held_up(validator):
            calls = [loop.submit(validator.submit, graph.entities, graph.relations) for _ in range(3)]
            calls[1].result()
            time.sleep(0.1)
            assert not calls[2].done()
        assert len({call.result().result().version for call in calls}) == 1


def test_memory_does_not_grow_with_the_rows_or_the_failures_submitted(client):
    graph, random = Graph.random(entities=4000, dimension=32), np.random.default_rng(1)
    triples, size, ids = graph.triples(2), 8 * 4000 * 32, np.arange(2000)
    broken = Gaussian(graph.entities.mean * np.nan, graph.entities.spread)
    with validator_of(client, graph, triples) as validator:
        tracemalloc.start()
        failures = [validator.submit(broken, graph.relations) for _ in range(8)]
        validator.submit(graph.entities, graph.relations)
        for _ in range(16):
            report = validator.submit_rows(entities=(ids, rows := oracle.gaussians(random, 2000, 32)))
        report.result()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 4 * size
    assert all(isinstance(failure.exception(), gausscore.InvalidArgument) for failure in failures)
    assert_report_is_of(report.result(), with_rows(graph, ids, rows), client, triples)


def test_a_diverged_snapshot_fails_its_own_report_and_the_rows_built_on_it(client):
    graph = Graph.random()
    triples, broken = graph.triples(4), with_rows(graph, [4], Gaussian(np.nan, 1.0))
    with validator_of(client, graph, triples) as validator:
        validator.submit(graph.entities, graph.relations)
        diverged = validator.submit(broken.entities, graph.relations)
        built_on_it = validator.submit_rows(entities=([0], oracle.rows(graph.entities, [1])))
        mended = validator.submit(graph.entities, graph.relations)
    with pytest.raises(gausscore.InvalidArgument, match=r"entities.mean\[4, 0\] is nan"):
        diverged.result()
    with pytest.raises(gausscore.FailedPrecondition, match="submit the whole tables"):
        built_on_it.result()
    assert_report_is_of(mended.result(), graph, client, triples)


def test_rows_build_on_a_snapshot_whose_report_was_cancelled(client):
    graph = Graph.random()
    triples, rows = graph.triples(4), oracle.rows(graph.entities, [1])
    with validator_of(client, graph, triples) as validator, held_up(validator):
        assert validator.submit(graph.entities, graph.relations).cancel()
        report = validator.submit_rows(entities=([0], rows))
    assert_report_is_of(report.result(), with_rows(graph, [0], rows), client, triples)


def test_two_jobs_have_a_temporary_model_each_until_they_close(client):
    graph = Graph.random()
    with validator_of(client, graph, graph.triples(3)) as one:
        with validator_of(client, graph, graph.triples(3)) as other:
            for each in (one, other):
                each.submit(graph.entities, graph.relations).result()
                assert each.model.info().storage == "temporary"
        assert names(client) & {one.model.name, other.model.name} == {one.model.name}
    assert one.model.name not in names(client)
    with pytest.raises(gausscore.Cancelled, match="closed"):
        one.submit(graph.entities, graph.relations)


def test_a_lease_is_renewed_only_while_its_validator_lives(server, monkeypatch):
    monkeypatch.setattr(_leases, "_RENEWALS", 6000)
    graph, renewed = Graph.random(), []
    with server.client() as client:
        send = client._transport.send

        def record(call):
            if call.method.name == "GetModel":
                renewed.append(call.request.model.name)
            return send(call)

        monkeypatch.setattr(client._transport, "send", record)
        kept, dropped = (validator_of(client, graph, graph.triples(3)) for _ in range(2))
        for validator in (kept, dropped):
            validator.submit(graph.entities, graph.relations).result()
        eventually(lambda name=dropped.model.name: name in renewed)
        del validator, dropped
        eventually(lambda: gc.collect() is not None and renewed[-3:] == [kept.model.name] * 3)


@pytest.mark.parametrize("action", ["hard_negatives", "submit", "close", "close without waiting"])
def test_a_reports_callback_may_call_anything_on_its_validator(client, action):
    graph, outcome = Graph.random(), Future()
    triples, tables = graph.triples(3), (graph.entities, graph.relations)
    validator = validator_of(client, graph, triples, max_pending=2)
    act = {
        "hard_negatives": lambda: validator.hard_negatives(triples).version,
        "submit": lambda: [validator.submit(*tables) for _ in range(3)][-1].result().version,
        "close": lambda: validator.close() or second.result(0).version,
        "close without waiting": lambda: validator.close(wait=False) or first.result().version,
    }[action]
    with validator:
        with held_up(validator):
            first, second = validator.submit(*tables), validator.submit(*tables)
            first.add_done_callback(lambda _: outcome.set_result(act()))
        assert outcome.result(60) == first.result().version
    assert validator.model.name not in names(client)


def test_closing_waits_for_the_callbacks_which_run_in_order_and_may_still_mine(client):
    graph, seen = Graph.random(), []
    triples = graph.triples(3)
    with validator_of(client, graph, triples) as validator, held_up(validator):
        for number in range(3):
            report = validator.submit(graph.entities, graph.relations)
            report.add_done_callback(lambda _, n=number: seen.append((n, len(validator.hard_negatives(triples).ids))))
    assert seen == [(0, 3), (1, 3), (2, 3)]


def test_closing_without_waiting_gives_up_what_is_pending(client):
    graph = Graph.random()
    validator = validator_of(client, graph, graph.triples(3))
    with ThreadPoolExecutor(1) as closer, held_up(validator):
        report = validator.submit(graph.entities, graph.relations)
        closer.submit(validator.close, wait=False)
        eventually(lambda: validator._abandoned)
    assert isinstance(report.exception(), gausscore.Cancelled)


def test_mistakes_are_refused_where_they_are_made(client):
    with pytest.raises(gausscore.InvalidArgument, match="by_relations is an option of neither"):
        Validator(client, [[0, 0, 1]], similarity="kl", by_relations=True)
    with pytest.raises(gausscore.InvalidArgument, match=r"must be a gausscore\.Client, not str"):
        Validator("localhost:50051", [[0, 0, 1]], similarity="kl")
    with Validator(client, [[0, 0, 1]], similarity="kl", max_pending=1) as validator:
        for _ in range(2):
            with pytest.raises(gausscore.InvalidArgument, match=r"entities must be a gausscore\.Gaussian"):
                validator.submit(np.ones((2, 2)), None)
        with pytest.raises(gausscore.FailedPrecondition, match="give other processes its `model`"):
            pickle.dumps(validator)


def test_known_triples_may_come_as_ids_and_labels_together(client):
    graph = Graph.random(known=30, labelled=True)
    triples, bare = graph.triples(3), replace(graph, known=None)
    mixed = [graph.known[:10], graph.triple_keys(graph.known[10:20]), graph.known[20:]]
    version = graph.put(client, "mixed", temporary=True).version
    assert replace(graph, known=mixed).put(client, "mixed", temporary=True).version == version
    assert bare.put(client, "mixed", temporary=True).update(known=mixed).version == version
    with validator_of(client, replace(graph, known=mixed), triples) as validator:
        assert {validator.submit(graph.entities, graph.relations).result().version for _ in range(2)} == {version}
