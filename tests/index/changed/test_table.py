"""Changed tables beside a plain NumPy copy, whose scores they must repeat bit for bit."""

import gc
import weakref

import numpy as np
import pytest

from gausscore_server.index.changed.folding import fold, folding_bytes, needs_folding
from gausscore_server.index.changed.table import base_of, change, change_bytes, with_removed
from gausscore_server.index.screen.chooser import PathChooser
from gausscore_server.kernels.arithmetic import FRACTION
from gausscore_server.ops.steps import complete
from tests.kernels.backends import opened
from tests.kernels.test_masks import assert_scans, mask_of
from tests.kernels.test_tables import Case, lists

NONE = np.empty(0, np.int64)


class Version:
    """A table and its plain copy. Rows are drawn from a small `pool`, so that most scores tie."""

    def __init__(self, backend, pool, table, drawn, present):
        self.backend, self.pool, self.table, self.drawn, self.present = backend, pool, table, drawn, present

    @staticmethod
    def first(backend, count, dimension=3, pool_rows=25):
        pool = Case(FRACTION, 3, pool_rows, dimension)
        drawn, table = pool.random.integers(pool_rows, size=count), backend.allocate(count, dimension)
        for part, values in enumerate((pool.mean, pool.variance)):
            table.write(part, range(count), values[drawn])
        return Version(backend, pool, table, drawn, np.ones(count, bool))

    def changed(self, written=0, added=0, removed=0):
        random, count = self.pool.random, len(self.drawn) + added
        old = random.permutation(len(self.drawn))
        rows, gone = np.append(np.arange(len(old), count), old[:written]), old[written : written + removed]
        drawn, present = np.resize(self.drawn, count), np.resize(self.present, count)
        drawn[rows], present[rows], present[gone] = random.integers(len(self.pool.mean), size=len(rows)), True, False
        values = self.pool.mean[drawn[rows]], self.pool.variance[drawn[rows]]
        table = complete(change(self.table, self.backend, count, rows, values, gone))
        return Version(self.backend, self.pool, table, drawn, present)

    def fold(self):
        return complete(fold(self.table, lambda: self.pool.queries))

    def check(self):
        pool, count, live = self.pool, len(self.drawn), np.flatnonzero(self.present)
        scores = pool.table(self.backend).open(pool.queries).score_all(range(len(pool.mean)))[:, self.drawn]
        assert self.table.shape[0] == count
        held = self.table.present.holds(np.arange(count)) if self.table.present else np.ones(count, bool)
        np.testing.assert_array_equal(held, self.present)
        mean, variance = self.table.gather(np.arange(count))
        np.testing.assert_array_equal(mean, np.where(self.present[:, None], pool.mean[self.drawn], 0))
        np.testing.assert_array_equal(variance, np.where(self.present[:, None], pool.variance[self.drawn], 1))
        scan = self.table.open(pool.queries, excluded=lists(*np.argsort(-scores)[:, :2]))
        np.testing.assert_array_equal(scan.score_all(range(count))[:, live], scores[:, live])
        np.testing.assert_array_equal(scan.score_pairs(live % 3, live), scores[live % 3, live])
        flags = pool.random.random(count) < 0.7
        assert_scans(scan, scores, range(count), self.present, None)
        assert_scans(scan, scores, range(9, count - 1), self.present & flags, mask_of(flags))
        assert_scans(scan, scores, pool.random.permutation(count)[:50], self.present & flags, mask_of(flags))


def test_a_changed_table_answers_as_a_plain_one_before_and_after_folding(backend):
    version = Version.first(backend, 90).changed(written=20, added=9, removed=7).changed(written=50, removed=9)
    version.check()
    done, later = version.fold(), version.changed(written=9, added=2, removed=3)
    done.apply(later.table)
    assert base_of(later.table) is not base_of(version.table)
    later.check()


def test_every_version_keeps_its_rows_through_later_changes_branches_and_folds():
    versions, folds, random = [Version.first(opened("cpu"), 70).changed(written=1)], [], np.random.default_rng(0)
    for _ in range(80):
        parent = versions[-1 if random.random() < 0.8 else random.integers(len(versions))]
        versions.append(parent.changed(*random.choice([0, 0, 1, 3, 30], 3)))
        if random.random() < 0.2:
            folds.append(versions[-1].fold())
        for done in folds[-2:] if random.random() < 0.3 else ():
            for version in versions[-4:]:
                done.apply(version.table)
    for version in versions:
        version.check()


def test_a_loaded_table_can_have_removed_rows_and_take_them_back():
    version, removed = Version.first(opened("cpu"), 70), np.arange(0, 70, 3)
    version.table, version.present[removed] = complete(with_removed(version.table, version.backend, removed)), False
    version.check()
    version.changed(written=40, added=2).check()


def test_versions_share_a_screen_that_is_built_later_and_a_fold_brings_its_own(monkeypatch):
    monkeypatch.setattr(PathChooser, "choose", lambda _: 0)
    version = Version.first(opened("cpu"), 9000, 16, pool_rows=3000).changed(written=100, removed=50)
    later = version.changed(written=50, added=40)
    complete(base_of(version.table).build_index("screen", version.pool.queries))
    assert later.table.index_bytes
    later.check()
    assert base_of(later.table).choosers
    later.fold().apply(later.table)
    assert base_of(later.table).shape == (9040, 16)
    assert later.table.index_bytes
    later.check()


def test_a_table_is_folded_once_many_rows_have_changed_and_the_old_base_is_then_freed():
    version = Version.first(opened("cpu"), 2000).changed(written=2)
    assert not needs_folding(version.table)
    version, old = version.changed(written=500), weakref.ref(base_of(version.table))
    assert needs_folding(version.table)
    assert folding_bytes(version.table) == 2000 * 3 * 8
    done = version.fold()
    done.apply(version.table)
    gc.collect()
    assert old() is None
    assert not needs_folding(version.table)


def test_folding_removals_alone_copies_nothing():
    version = Version.first(opened("cpu"), 100).changed(removed=30)
    base = base_of(version.table)
    assert folding_bytes(version.table) == 0
    version.fold().apply(version.table)
    assert base_of(version.table) is base
    version.check()


@pytest.mark.parametrize("count", [100, 100_000])
def test_rewriting_a_row_takes_the_same_small_memory_in_any_table(count):
    backend, row = opened("cpu"), np.ones((1, 8), np.float32)
    table, taken = backend.allocate(count, 8), []
    for _ in range(500):
        taken.append(change_bytes(table, 1))
        table = complete(change(table, backend, count, np.array([5]), (row, row), NONE))
    assert 0 < max(taken) < 10_000
    assert np.count_nonzero(taken) < 20
