"""The clusters of a table, and a search of them beside the scores of all its rows."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gausscore_server.index.changed.folding import fold
from gausscore_server.index.changed.table import base_of, change
from gausscore_server.index.clusters import index
from gausscore_server.index.clusters.index import build_clusters
from gausscore_server.index.clusters.kmeans import Quantiser
from gausscore_server.index.clusters.layout import divide
from gausscore_server.index.screen.codes import Codebook
from gausscore_server.index.table import CLUSTERS, indexable
from gausscore_server.kernels import keys
from gausscore_server.kernels.clusters import GAVE_UP, TILE_ROWS, list_readers, plan_round
from gausscore_server.kernels.interface import Lists
from gausscore_server.kernels.masks import Mask
from gausscore_server.ops.steps import complete
from tests.index.cases import KINDS, TROUBLES, Case, one_row
from tests.kernels.backends import opened


def in_groups(random, rows, typical, asked):
    """Forty tight groups that lie far apart."""
    centres = 6 * random.normal(size=(40, rows.mean.shape[1]))
    for each in (rows, typical, asked):
        each.mean[:] = centres[random.integers(40, size=len(each.mean))] + each.mean / 2


def test_k_means_keeps_distant_groups_apart():
    random = np.random.default_rng(0)
    groups = random.integers(12, size=4000)
    points = (20 * random.normal(size=(12, 8))[groups] + random.normal(size=(4000, 8))).astype(np.float32)
    labels = complete(complete(Quantiser.fit(points, 100)).label(points))
    assert all(len(set(groups[labels == label])) == 1 for label in set(labels))


@settings(max_examples=12)
@given(st.sampled_from(KINDS), st.lists(st.sampled_from(TROUBLES), max_size=2), st.integers(1, 3000))
def test_each_row_is_in_one_cluster_whatever_its_values(kind, troubles, rows):
    case = Case(kind, rows, 1, 5, troubles)
    assume(case.bounded)
    (starts, order, cluster_of), mean, variance = complete(divide(opened("cpu").wrap(*case.rows), case.typical))
    slots = np.flatnonzero(order >= 0)
    assert sorted(order[slots]) == list(range(rows))
    np.testing.assert_array_equal(cluster_of[order[slots]], starts.searchsorted(slots // TILE_ROWS, "right") - 1)
    assert len(mean) == len(variance) == len(set(cluster_of)) == len(starts) - 1


def test_equal_rows_are_cut_into_clusters_of_a_bounded_size():
    case = Case(KINDS[0], 20_000, 1, 4, [one_row])
    layout, mean, _ = complete(divide(opened("cpu").wrap(*case.rows), case.typical))
    assert np.bincount(layout.cluster_of).max() < 1000
    np.testing.assert_allclose(mean, case.rows.mean[: len(mean)], rtol=1e-5)


def test_a_query_reads_until_it_is_depth_times_as_far_as_its_answers_lie():
    """A hundred clusters of two tiles, where row i is in cluster i. Each query has read the first four."""
    rankings, starts = np.tile(np.arange(100, dtype=np.uint32), (4, 1)), np.arange(0, 202, 2)
    top = keys.of(np.zeros((4, 2), np.float32), np.array([[0, 0], [1, 3], [0, 0], [3, 3]]))
    top[2, 0] = keys.NONE  # a missing answer counts as lying at the end of what has been read
    done, (stops, positions, offsets) = np.full(4, 4), (np.empty(size, np.int64) for size in (4, 101, 101))
    plan = starts, np.arange(100, dtype=np.uint16), 4.0, 100.0, done, stops, positions, offsets
    readers = np.empty(plan_round(rankings, top, *plan), np.int64)
    list_readers(rankings, done, stops, offsets, readers)
    assert done.tolist() == [4, 12, 10, GAVE_UP]
    assert Lists(offsets, readers).owners().tolist() == [4, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 9, 10, 11]
    assert readers.tolist() == [1, 2] * 6 + [1, 1]


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_a_search_finds_the_exact_best_of_the_allowed_rows_that_it_reads(backend, kind, monkeypatch):
    case = Case(kind, 8000, 6, 6, [in_groups])
    table, random, visited = backend.wrap(*case.rows), case.random, np.zeros((6, 1 << 16), bool)
    clusters = complete(build_clusters(table, case.typical))
    packed = keys.of(table.open(case.queries).score_all(range(8000)), np.arange(8000))
    is_allowed, excluded = random.random(8000) < 0.7, np.sort(packed.argsort()[:, -6::2])
    allowed = Mask.filled(8000, False).assign(np.flatnonzero(is_allowed), True)

    def listed(*arguments):
        list_readers(*arguments)
        readers = Lists(*arguments[-2:])
        visited[readers.ids, readers.owners()] = True

    monkeypatch.setattr(index, "list_readers", listed)
    monkeypatch.setattr(clusters.rows, "most_pairs", 3000)  # so that a round takes several slices
    monkeypatch.setattr(Codebook, "likely", lambda _, probes, errors: probes)
    monkeypatch.setattr(clusters.rows, "most_share", 1.0)
    direct = table.open(case.queries, excluded=Lists(np.arange(7) * 3, excluded.ravel()))
    found, gave_up = complete(clusters.search(direct, 12, 3.0, allowed))
    packed[:, ~is_allowed] = packed[np.arange(6)[:, None], excluded] = keys.NONE
    is_read = visited[:, clusters.layout.cluster_of]
    np.testing.assert_array_equal(np.sort(found), np.sort(np.where(is_read, packed, keys.NONE))[:, -12:])
    assert is_read.mean() < 0.3
    assert not gave_up.all()
    assert np.isin(np.sort(packed)[~gave_up, -12:], found).mean() > 0.9


def test_a_search_goes_on_until_it_has_k_answers_or_gives_up():
    case, allowed = Case(KINDS[0], 20_000, 30, 4, [in_groups]), Mask.filled(20_000, False)
    table, allowed = opened("cpu").wrap(*case.rows), allowed.assign(np.arange(0, 20_000, 20), True)
    found, gave_up = complete(
        complete(build_clusters(table, case.typical)).search(table.open(case.queries), 40, 1, allowed)
    )
    assert not gave_up.all()
    assert (found[~gave_up] != keys.NONE).all()


def test_without_clusters_in_the_rows_the_queries_give_up_after_reading_little():
    case = Case(KINDS[0], 40_000, 20, 64)
    table = opened("cpu").wrap(*case.rows)
    assert complete(complete(build_clusters(table, case.typical)).search(table.open(case.queries), 10, 12, None))[
        1
    ].all()


def test_a_fold_gives_the_new_base_clusters_that_hold_the_changed_rows():
    case, backend, none = Case(KINDS[3], 40_000, 5, 4, [in_groups]), opened("cpu"), np.empty(0, np.int64)
    table, added = indexable(backend.wrap(*case.rows)), np.arange(40_000, 40_005)
    complete(table.build_index(CLUSTERS, case.typical))
    changed = complete(change(table, backend, 40_005, added, (case.queries.mean, case.queries.a**2), none))
    complete(fold(changed, lambda: case.typical)).apply(changed)
    found, gave_up = complete(base_of(changed).open(case.queries).nearby(1, 4.0))
    assert not gave_up.any()
    np.testing.assert_array_equal(keys.unpack(found.max(1))[1], added)
