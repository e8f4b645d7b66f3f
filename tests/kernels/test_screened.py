"""When a table gets its screen, and that a served model's answers do not change when it does."""

import logging
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

import gausscore_server
from gausscore import Gaussian
from gausscore_server.index.screen import table as screened
from gausscore_server.kernels import keys
from gausscore_server.kernels.cpu.backend import CpuTable
from gausscore_server.kernels.interface import Lists
from gausscore_server.kernels.screen import Screen
from tests.kernels.test_screen import KINDS, Case

ROWS = range(8192)
NOUNS = [("entity", "entities"), ("relation", "relations")]


@pytest.fixture(scope="module")
def case():
    return Case(KINDS[4], len(ROWS), 4, 16)


@pytest.fixture
def table(case):
    return screened.screened(CpuTable(*case.rows), case.typical)


def built(table=None):
    """Wait for any builder, and return the table's screen."""
    for thread in threading.enumerate():
        if thread.name == "gausscore-screen":
            thread.join()
    return table and table.screen


def rank(table, case, rows=ROWS):
    return table.count(case.queries, rows, case.queries.offset - 30)


@pytest.mark.parametrize("shape", [(8191, 16), (8192, 15)])
def test_a_small_table_stays_plain(case, shape):
    plain = CpuTable(*np.ones((2, *shape), np.float32))
    assert screened.screened(plain, case.typical) is plain


def test_a_table_is_screened_once_and_its_copy_is_plain(table, case):
    assert screened.screened(table, case.typical) is table
    assert isinstance(table.copy(len(ROWS)), CpuTable)


def test_the_screen_is_built_once_eight_queries_have_scanned_every_row(table, case):
    before = rank(table, case)
    rank(table, case, ROWS[:4096])
    assert built(table) is None
    rank(table, case, ROWS[4096:])
    screen = built(table)
    assert screen is not None
    for _ in range(3):
        np.testing.assert_array_equal(rank(table, case), before)
    assert built(table) is screen


def test_lists_of_candidates_and_other_forms_ask_for_no_screen(table, case):
    for _ in range(5):
        rank(table, case, np.array(ROWS))
        rank(table, Case(KINDS[3], 1, 4, 16))
    assert built(table) is None


def test_a_large_table_waits_longer_for_rankings_than_for_top_k(table, case, monkeypatch):
    monkeypatch.setattr(screened, "_LARGE_BYTES", 0)
    for _ in range(10):
        rank(table, case)
    assert built(table) is None
    for _ in range(2):
        table.best(case.queries, ROWS, 1, np.full(4, keys.NONE), Lists.empty(4))
    assert built(table) is not None


def test_without_room_for_a_screen_scans_stay_direct(table, case, monkeypatch, caplog):
    monkeypatch.setattr("gausscore_server.kernels.cpu.backend.CpuBackend.memory", lambda _: (0, 1000))
    with caplog.at_level(logging.WARNING):
        before = rank(table, case)
        rank(table, case)
        assert built(table) is None
    assert "no room for a model's screen" in caplog.text
    np.testing.assert_array_equal(rank(table, case), before)


@pytest.mark.parametrize(("ranks", "fits"), [(1, True), (4, False)])
def test_the_ranks_on_a_machine_share_the_room_for_their_screens(table, case, monkeypatch, ranks, fits):
    monkeypatch.setattr("gausscore_server.kernels.cpu.backend.CpuBackend.memory", lambda _: (0, 2_000_000))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    rank(table, case)
    rank(table, case)
    assert (built(table) is not None) == fits
    assert table.screen_bytes == (len(ROWS) * (3 * 16 + 20) if fits else 0)


def test_the_builder_stops_once_its_table_is_dropped(case, monkeypatch):
    plain, dropped, gathers = CpuTable(*case.rows), threading.Event(), []
    table, gather = screened.screened(plain, case.typical), plain.gather
    monkeypatch.setattr(plain, "gather", lambda ids: (dropped.wait(), gathers.append(ids), gather(ids))[-1])
    rank(table, case)
    rank(table, case)
    del table
    dropped.set()
    built()
    assert len(gathers) == 1  # the sample, and no run of rows


@pytest.mark.parametrize("similarity", ["kl", "expected_likelihood"])
def test_a_server_gives_the_same_ranks_and_lists_on_wn18rr_before_and_after(wn18rr, similarity, monkeypatch):
    tables, screens = load_file(wn18rr / "tables.safetensors"), []
    parts = {plural: Gaussian(tables[f"{noun}_mean"], tables[f"{noun}_variance"]) for noun, plural in NOUNS}
    labels = {f"{noun}_labels": (wn18rr / f"{plural}.txt").read_text().split() for noun, plural in NOUNS}
    triples = np.array([line.split() for line in (wn18rr / "test.txt").read_text().splitlines()[:200]])
    load = Screen.load
    monkeypatch.setattr(Screen, "load", lambda *arguments: screens.append(1) or load(*arguments))
    monkeypatch.setattr(screened.PathChooser, "choose", lambda _: 0)

    def answers(model):
        report = model.evaluate(triples)
        top = model.top_k(heads=triples[:, 0], relations=triples[:, 1], k=10)
        return report.both.optimistic_ranks, report.both.pessimistic_ranks, top.ids, top.scores

    with gausscore_server.embedded(device="cpu") as client:
        model = client.put_model("wn18rr", **parts, **labels, similarity=similarity, known=triples[:100])
        with monkeypatch.context() as patch:
            patch.setattr(screened, "_QUERIES_FIRST", np.inf)
            before = answers(model)
        model.evaluate(triples[:8])
        built()
        screens.clear()
        after = answers(model)
    assert screens
    assert len(before[0]) == 400
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(new, old)
