"""`score_broadcast`, against the scores of the same pairs one by one."""

import tracemalloc

import numpy as np
import pytest

from gausscore_server.kernels.arithmetic import WEIGHTED
from gausscore_server.ops.broadcast import score_broadcast
from gausscore_server.ops.steps import complete
from tests.kernels.backends import opened
from tests.kernels.test_tables import Case

CASE = Case(WEIGHTED, 50, 70, 3)


def prepare(places):
    return CASE.queries.take(places % 50)


@pytest.mark.parametrize("slice_terms", [3000, 10**9])
@pytest.mark.parametrize(
    ("shape", "ids_shape"),
    [
        ((), ()),
        ((7,), (7,)),
        ((9, 1), (40,)),
        ((9,), (40, 1)),
        ((1, 5, 3, 1), (6, 1, 3, 7)),
        ((4, 1, 6), (4, 30, 1)),
        ((3, 4, 5), (5,)),
        ((3, 1), (3, 50)),
        ((0, 1), (4,)),
    ],
    ids=str,
)
def test_any_order_of_axes_gives_each_pair_its_score_in_a_contiguous_array(shape, ids_shape, slice_terms):
    table, ids = CASE.table(opened("cpu")), np.asarray(np.random.default_rng(0).integers(70, size=ids_shape))
    table.slice_terms = slice_terms
    scores = complete(score_broadcast(table, prepare, shape, ids))
    owners = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 50
    np.testing.assert_array_equal(scores, table.open(CASE.queries).score_all(range(70))[owners, ids], strict=True)
    assert scores.flags.c_contiguous


@pytest.mark.parametrize(
    ("shape", "ids_shape"),
    [((500, 100, 200), (200,)), ((1,), (10_000_000,)), ((2000,), (5000, 1))],
    ids=["many queries", "one long row", "transposed"],
)
def test_the_result_is_the_only_array_that_grows_with_the_broadcast(shape, ids_shape):
    table, ids = CASE.table(opened("cpu")), np.zeros(ids_shape, np.int64)
    tracemalloc.start()
    try:
        steps = score_broadcast(table, prepare, shape, ids)
        for _ in zip(range(12), steps, strict=False):
            pass
        assert 40_000_000 < tracemalloc.get_traced_memory()[1] < 80_000_000
    finally:
        tracemalloc.stop()
