"""When a table gets its screen, and that a served model's answers do not change when it does."""

import logging
import threading
import weakref

import numpy as np
import pytest
from safetensors.numpy import load_file

from gausscore import Gaussian
from gausscore_server.engine.store import indexes
from gausscore_server.index.screen.chooser import PathChooser
from gausscore_server.index.screen.screen import Screen
from gausscore_server.index.table import SCREEN, indexable
from gausscore_server.kernels.cpu.backend import CpuBackend, CpuTable
from tests.callers import eventually
from tests.graphs import Graph

GRAPH = Graph.random(entities=50_000, dimension=16)
SCREEN_BYTES = 50_000 * (3 * 16 + 24)
NOUNS = [("entity", "entities"), ("relation", "relations")]


def search(model, **options):
    return model.top_k(heads=range(16), relations=0, **options).ids


@pytest.fixture
def begun(monkeypatch):
    """An entry for each build of a screen that the server has decided on, which is before the call's answer."""
    builds, build = [], indexes.IndexBuilder._build
    monkeypatch.setattr(indexes.IndexBuilder, "_build", lambda *each: builds.append(1) or build(*each))
    return builds


@pytest.mark.parametrize("shape", [(100, 64), (50_000, 2)])
def test_a_small_table_is_never_to_have_a_screen(shape):
    assert SCREEN not in indexable(CpuTable(*np.ones((2, *shape), np.float32))).index_needs


def test_a_model_gets_one_screen_once_it_is_scanned_enough_and_keeps_its_answers(inside, begun):
    model = GRAPH.put(inside)
    plain = model.info().bytes
    model.top_k(heads=0, relations=0)
    search(model, candidates=range(50_000))
    model.top_k(heads=range(16), tails=0)
    assert not begun
    before = search(model)
    eventually(lambda: model.info().bytes == plain + SCREEN_BYTES)
    for _ in range(4):
        assert np.array_equal(search(model), before)
    assert len(begun) == 1


def test_a_large_table_waits_longer_for_rankings_than_for_top_k(inside, begun, monkeypatch):
    monkeypatch.setattr(indexes, "_LARGE_BYTES", 0)
    model = GRAPH.put(inside)
    model.evaluate(GRAPH.triples(16))
    assert not begun
    search(model)
    assert begun


def test_a_screen_waits_until_the_memory_budget_can_grant_it(inside, monkeypatch, caplog):
    monkeypatch.setattr(indexes, "_RETRY_SECONDS", 0)
    model = GRAPH.put(inside)
    plain = model.info().bytes
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr(CpuBackend, "memory", lambda _: (0, SCREEN_BYTES // 2))
        before = search(model)
        eventually(lambda: "too little free memory for a model's screen" in caplog.text)
        assert model.info().bytes == plain
    eventually(lambda: np.array_equal(search(model), before) and model.info().bytes == plain + SCREEN_BYTES)


def test_a_build_stops_and_frees_its_table_once_the_model_is_deleted(inside, monkeypatch):
    model, gather = Graph.random(entities=100_000, dimension=16).put(inside), CpuTable.gather
    reached, deleted, tables = threading.Event(), threading.Event(), []

    def held(table, ids):
        if table.shape[0] == 100_000 and len(ids) > 1000:  # only the builder reads so many rows
            tables.append(weakref.ref(table))
            reached.set()
            deleted.wait(30)
        return gather(table, ids)

    monkeypatch.setattr(CpuTable, "gather", held)
    search(model)
    assert reached.wait(30)
    inside.delete_model("graph")
    deleted.set()
    eventually(lambda: tables[0]() is None)
    assert len(tables) == 1  # the sample, and none of the runs of rows


@pytest.mark.parametrize("similarity", ["kl", "expected_likelihood"])
def test_a_server_gives_the_same_ranks_and_lists_on_wn18rr_before_and_after(inside, wn18rr, similarity, monkeypatch):
    tables, opened = load_file(wn18rr / "tables.safetensors"), []
    parts = {plural: Gaussian(tables[f"{noun}_mean"], tables[f"{noun}_variance"]) for noun, plural in NOUNS}
    labels = {f"{noun}_labels": (wn18rr / f"{plural}.txt").read_text().split() for noun, plural in NOUNS}
    triples = np.array([line.split() for line in (wn18rr / "test.txt").read_text().splitlines()[:200]])
    open_screen = Screen.open
    monkeypatch.setattr(Screen, "open", lambda *arguments: opened.append(1) or open_screen(*arguments))
    monkeypatch.setattr(PathChooser, "choose", lambda _: 0)

    def answers(model):
        report = model.evaluate(triples)
        top = model.top_k(heads=triples[:, 0], relations=triples[:, 1], k=10)
        return report.both.optimistic_ranks, report.both.pessimistic_ranks, top.ids, top.scores

    model = inside.put_model("wn18rr", **parts, **labels, similarity=similarity, known=triples[:100])
    with monkeypatch.context() as patch:
        patch.setattr(indexes, "_QUERIES_FIRST", np.inf)
        before, plain = answers(model), model.info().bytes
    assert not opened
    model.evaluate(triples[:8])
    eventually(lambda: model.info().bytes > plain)
    after = answers(model)
    assert opened
    assert len(before[0]) == 400
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(new, old)
