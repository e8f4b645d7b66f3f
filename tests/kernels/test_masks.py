"""Masks against arrays of booleans, and masked scans against the scores of the allowed rows."""

import numpy as np
import pytest

from gausscore_server.index.screen.screen import build_screen
from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import FRACTION, WEIGHTED
from gausscore_server.kernels.masks import Mask
from gausscore_server.ops.steps import complete
from tests.kernels.backends import opened
from tests.kernels.test_tables import Case, lists, ranked


def mask_of(flags):
    return Mask.filled(len(flags), False).assign(np.flatnonzero(flags), True)


def assert_holds(mask, flags):
    assert (mask.count, mask.size) == (len(flags), flags.sum())
    np.testing.assert_array_equal(mask.holds(np.arange(len(flags))), flags)
    np.testing.assert_array_equal(mask.among(range(len(flags))), np.flatnonzero(flags))


def assert_scans(scan, scores, rows, flags, allowed, k=7):
    """That `count` and `best` of `rows` are those of the matrix `scores`, on the rows whose flag is set."""
    ids = np.array(rows, np.int64)
    ids, thresholds = ids[flags[ids]], np.sort(scores)[:, -min(20, scores.shape[1])].copy()
    counts = np.stack([compare(scores[:, ids], thresholds[:, None]).sum(1) for compare in (np.greater, np.equal)], 1)
    np.testing.assert_array_equal(scan.count(rows, thresholds, allowed), counts)
    found = np.sort(scan.best(rows, k, np.full(len(scores), keys.NONE), allowed))[:, ::-1][:, :k]
    for q, row in enumerate(found):
        expected = ranked(scores[q, ids], ids, k, scan.excluded.take(slice(q, q + 1)).ids)
        assert list(zip(*keys.unpack(row[row != keys.NONE]), strict=True)) == expected


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 64, 200])
def test_a_mask_is_a_set_of_rows(count):
    random = np.random.default_rng(count)
    flags, other, ids = random.random(count) < 0.5, random.random(count + 40) < 0.5, np.arange(0, count, 3).repeat(2)
    mask = mask_of(flags)
    assert_holds(mask & mask_of(other), flags & other[:count])
    np.testing.assert_array_equal(
        mask.among(range(count // 3, count // 2)), mask.among(np.arange(count // 3, count // 2))
    )
    for value in (False, True):
        assert_holds(Mask.filled(count, value), np.full(count, value))
        assert_holds(mask.assign(ids, value), np.where(np.arange(count) % 3, flags, value))
        assert_holds(mask.resized(count // 2, value), flags[: count // 2])
        for more in (1, 32, 70):
            assert_holds(mask.resized(count + more, value), np.append(flags, [value] * more))
    assert_holds(mask, flags)


@pytest.mark.parametrize("is_screened", [False, True], ids=["direct", "screened"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
def test_a_masked_scan_gives_the_answers_of_the_allowed_rows(backend, is_screened, share):
    case = Case(WEIGHTED, 5, 2500, 4)
    case.mean[::2], case.variance[::2] = case.mean[1::2], case.variance[1::2]
    table, flags = case.table(backend), case.random.random(2500) < share
    flags[1000:1100] = False
    scores, allowed = table.open(case.queries).score_all(range(2500)), mask_of(flags)
    scan = table.open(case.queries, excluded=lists(*np.argsort(-scores)[:, :3]))
    if is_screened:
        scan = complete(build_screen(table, case.queries)).open(scan)
    for rows in (range(37, 2500), case.random.permutation(2500)[:300]):
        assert_scans(scan, scores, rows, flags, allowed)


def test_threads_share_a_masked_scan_of_a_long_table():
    case = Case(FRACTION, 9, 50_000, 16)
    scan, flags = case.table(opened("cpu")).open(case.queries), case.random.random(50_000) < 0.8
    assert_scans(scan, scan.score_all(range(50_000)), range(5, 49_999), flags, mask_of(flags))
