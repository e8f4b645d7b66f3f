"""Counts against several thresholds of each query, compared with counting the direct kernel's scores in NumPy."""

import numpy as np
import pytest

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.cpu import counting
from tests.kernels.backends import opened
from tests.kernels.test_tables import Case


def assert_counts(scan, rows, lengths):
    """The thresholds are scores of the table's rows, with repeats, and the floats just beside some of them."""
    scores, random = scan.score_all(range(scan.table.shape[0])), np.random.default_rng(0)
    chosen = [random.choice(row, length) for row, length in zip(scores, np.resize(lengths, len(scores)), strict=True)]
    for each in chosen:
        each[1::3], each[2::3] = np.nextafter(each[1::3], np.inf), np.nextafter(each[2::3], -np.inf)
    chosen = [np.sort(each)[::-1] for each in chosen]
    expected = [
        np.concatenate([compare(row[rows], each[:, None]).sum(1) for row, each in zip(scores, chosen, strict=True)])
        for compare in (np.greater, np.equal)
    ]
    found = scan.count_each(rows, np.cumsum([0, *map(len, chosen)]), np.concatenate(chosen))
    np.testing.assert_array_equal(found, expected)


def as_pairs(case):
    """The queries of a pair similarity that is a matrix product."""
    if case.queries.form != DISTANCE:
        case.queries.a[:] = 0
    case.choose_groups()
    return case.table(opened("cpu")).open(case.queries)


@pytest.mark.parametrize("rows", [range(5, 700), np.arange(699, 0, -3), range(0)], ids=["run", "ids", "none"])
def test_short_and_long_lists_are_counted_exactly(backend, rows):
    case = Case(FRACTION, 4, 700, 5)
    case.mean[::2], case.variance[::2] = case.mean[1::2], case.variance[1::2]
    case.mix_groups()
    assert_counts(case.table(backend).open(case.queries), rows, [1, 5, 1500, 65])


def test_a_gpu_counts_a_slice_in_several_blocks(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("gausscore_server.kernels.cuda.counting"), "BLOCK_SCORES", 200)
    case = Case(DISTANCE, 2, 250, 3)
    for rows in (range(3, 250), np.arange(249, 0, -1)):
        assert_counts(case.table(opened("cuda")).open(case.queries), rows, [2, 70])


@pytest.mark.parametrize("form", [WEIGHTED, FRACTION, DISTANCE])
@pytest.mark.parametrize(("dimension", "decades", "shift"), [(8, (-1, 1), 0), (70, (-1, 0.5), 1e3), (33, (-9, -8), 0)])
def test_a_matrix_product_alone_gives_the_direct_kernels_counts(monkeypatch, form, dimension, decades, shift):
    monkeypatch.delattr(counting, "_count_directly")
    monkeypatch.setattr(counting, "_PAIRS_PER_DOUBT", 2)
    case = Case(form, 20, 3000, dimension, decades)
    case.mean += shift
    case.queries.mean[:] += shift
    for rows in (range(7, 3000), np.arange(2999, 0, -2)):
        assert_counts(as_pairs(case), rows, [1, 9, 2, 3, 70] * 3 + [1100])


@pytest.mark.parametrize("form", [WEIGHTED, FRACTION, DISTANCE])
@pytest.mark.parametrize("fault", ["all equal", "far clusters", "wide variances", "overflow", "underflow"])
def test_counts_stay_exact_where_a_product_is_of_no_use(form, fault):
    case = Case(form, 260, 200, 16, {"wide variances": (-12, 12), "underflow": (-32, -30)}.get(fault, (-1, 1)))
    if fault == "all equal":
        case.mean[:], case.variance[:] = case.mean[0], case.variance[0]
    elif fault == "far clusters":
        case.mean[::2] += 1e4
        case.queries.mean[::2] += 1e4
    elif fault != "wide variances":
        case.mean *= 1e16 if fault == "overflow" else 1e-20
        case.queries.mean[:] *= 1e16 if fault == "overflow" else 1e-20
    assert_counts(as_pairs(case), range(200), [3, 1, 80] * 40 + [1100])
