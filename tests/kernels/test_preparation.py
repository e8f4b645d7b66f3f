"""Queries that are prepared from rows on a device: against the plain formula, and bit for bit against the host's."""

import numpy as np
import pytest

from gausscore_server.kernels import ranges
from gausscore_server.kernels.interface import QueryRows
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import SIMILARITIES, Scoring
from tests import oracle
from tests.graphs import assert_close

SIDES = [(name, "item") for name in SIMILARITIES]
SIDES += [(name, side) for name in oracle.TRIPLE_KINDS for side in ("head", "relation", "tail")]


def extent_of(rows):
    extent = ranges.empty_extent(rows.mean.shape[1])
    for bounds, values in zip(extent, rows, strict=True):
        ranges.widen(bounds, values)
    return extent


class Case:
    """Queries by id. The variances of the first few entities are scaled, so that every group size occurs."""

    def __init__(self, backend, similarity, side, dimension, count):
        random = np.random.default_rng(dimension)
        entities, relations = (
            Gaussians(*np.float32([random.normal(size=(rows, dimension)), random.uniform(0.1, 2, (rows, dimension))]))
            for rows in (23, 5)
        )
        self.rows, self.scoring = relations if side == "relation" else entities, Scoring(similarity, scale=-1.5)
        first = Gaussians(entities.mean, entities.variance * np.float32([1e4, 1e12, 1e-4, 1e-12, *[1] * 19])[:, None])
        parts = first, {"item": first, "relation": entities}.get(side, relations)
        ids = [np.arange(count) % len(part.mean) for part in parts]
        self.given = [Gaussians(part.mean[own], part.variance[own]) for part, own in zip(parts, ids, strict=True)]
        located = [backend.wrap(*part).locate(own) for part, own in zip(parts, ids, strict=True)]
        self.table = backend.wrap(*self.rows)
        self.queries = QueryRows(self.scoring.recipe(side), extent_of(self.rows), *located)
        self.on_host = self.scoring.prepare_triple(side, *self.given, self.queries.extent)


@pytest.mark.parametrize(("similarity", "side"), SIDES)
def test_a_device_prepares_the_hosts_queries_and_their_scores_are_the_formulas(backend, similarity, side):
    case = Case(backend, similarity, side, 37 if side == "tail" else 6, 11)
    prepared = case.table.prepare(case.queries)
    assert case.on_host.bounded.all()
    for ours, theirs in zip(prepared, case.on_host.queries, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    first, second = (oracle.rows(part, np.arange(11)[:, None]) for part in case.given)
    rows = oracle.rows(case.rows, slice(None))
    roles = {"head": (rows, second, first), "relation": (first, rows, second)}
    kinds = (oracle.pair_scores, oracle.pair_tolerance), (oracle.triple_scores, oracle.triple_tolerance)
    given = (first, rows) if side == "item" else roles.get(side, (first, second, rows))
    expected, tolerance = (each(similarity, *given) for each in kinds[side != "item"])
    assert_close(case.table.open(prepared).score_all(range(len(case.rows.mean))), -1.5 * expected, 1.5 * tolerance)


@pytest.mark.parametrize(("similarity", "side"), [("kl", "tail"), ("kl", "item"), ("wasserstein", "item")])
def test_pairs_that_are_prepared_and_scored_in_one_pass_have_the_bits_of_a_scan(backend, similarity, side):
    case, random = (
        Case(backend, similarity, side, 67 if side == "tail" and backend.is_host else 5, 100),
        np.random.default_rng(0),
    )
    scores = case.table.open(case.on_host.queries).score_all(range(23))
    lists = np.arange(100).repeat(random.choice([0, 1, 1, 1, 3, 700 if backend.is_host else 9], 100))
    owners = np.concatenate([np.arange(100), lists, random.integers(100, size=50)])
    ids = random.integers(23, size=len(owners))
    np.testing.assert_array_equal(case.table.score_pairs(case.queries, owners, ids), scores[owners, ids])


def test_a_scan_reads_the_queries_where_the_device_prepared_them(backend):
    case = Case(backend, "wasserstein", "item", 6, 11)  # all in one group, so that they are scanned as one batch
    scores = [
        case.table.open(each).score_all(range(23)) for each in (case.table.prepare(case.queries), case.on_host[0])
    ]
    np.testing.assert_array_equal(*scores)


def one_query(similarity, mean, variance):
    """Prepared for a table whose rows all have the mean 0 and the variance 1."""
    query, table = (Gaussians(*np.float32(each)[:, None, None].repeat(3, 2)) for each in ([mean, variance], [0, 1]))
    return Scoring(similarity).prepare_pair(query, extent_of(table))


@pytest.mark.parametrize("variance", [1e-45, 1e-40, 0.3, 1, 1e36])
def test_a_querys_own_logarithm_is_right_across_float32s_range(variance):
    queries, bounded = one_query("kl", 0, variance)
    assert bounded.all()
    np.testing.assert_allclose(queries.offset, 1.5 * (np.log(np.float64(np.float32(variance))) + 1), 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("similarity", "mean", "variance"),
    [("kl", 0, 0), ("reverse_kl", 0, 0), ("reverse_kl", 0, 1e-40), ("expected_likelihood", 0, 3e38)]
    + [(name, 1e19, 1) for name in SIMILARITIES],
)
def test_a_query_whose_scores_may_not_be_finite_is_marked(similarity, mean, variance):
    queries, bounded = one_query(similarity, mean, variance)
    assert not bounded.any()
    assert queries.group[0] in (1, 4, 16)
