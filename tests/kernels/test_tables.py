"""The contract of `Table` and `Scan`, on both back ends, against the three sums in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.interface import MEAN, VARIANCE, Lists, Queries
from gausscore_server.kernels.preparation import group_size

every_form = pytest.mark.parametrize("form", [WEIGHTED, FRACTION, DISTANCE], ids=["weighted", "fraction", "distance"])


@pytest.fixture
def gpu_tiles(backend, monkeypatch):
    """Make the interpreter, which would fit its tiles to the job, use those of a GPU."""
    if backend.name != "cpu":
        monkeypatch.setattr("gausscore_server.kernels.cuda.device.Interpreter.fit", lambda _, tile, *__: tile)


class Case:
    """Random queries and rows, with variances spread evenly over the powers of ten in `decades`."""

    def __init__(self, form, queries, rows, dimension, decades=(-1, 0.5)):
        random = np.random.default_rng([form, queries, rows, dimension])

        def spreads(count):
            return (10 ** random.uniform(*decades, (count, dimension))).astype(np.float32)

        self.mean, self.variance = random.standard_normal((rows, dimension), np.float32), spreads(rows)
        mean, a, w = random.standard_normal((queries, dimension), np.float32), spreads(queries), spreads(queries)
        self.queries = Queries(
            form, -0.5, mean, a, w, random.standard_normal(queries, np.float32), np.ones(queries, int)
        )
        self.choose_groups()
        self.random = random

    def choose_groups(self):
        """The largest groups that `preparation` allows, from the range of each query's terms in float32."""
        mean, a, w = (field[:, None] for field in self.queries[2:5])
        sums, square = a + self.variance, (mean - self.mean) ** 2
        with np.errstate(over="ignore"):
            terms = ((square + w) / sums).max(1).sum(1)
            self.queries.group[:] = group_size(
                self.queries.form, terms, sums.min((1, 2), initial=1), sums.max((1, 2), initial=1)
            )

    def table(self, backend):
        return backend.wrap(self.mean, self.variance)

    def mix_groups(self):
        """A smaller group than a query's own is always safe."""
        self.queries.group[:] = np.minimum(self.queries.group, np.resize([16, 1, 4, 16], len(self.queries.group)))

    def assert_close(self, scores):
        """Within 1e-5 of the oracle, relative to the sum of the terms' magnitudes."""
        mean, a, w = (field.astype(np.float64)[:, None] for field in self.queries[2:5])
        x, b = mean - self.mean, self.variance.astype(np.float64)
        first, second = {
            WEIGHTED: (w * (x**2 + b), -np.log(a + b)),
            FRACTION: ((x**2 + w) / (a + b), np.log(a + b)),
            DISTANCE: (x**2, (a - np.sqrt(b)) ** 2),
        }[self.queries.form]
        factor, offset = self.queries.factor, self.queries.offset[:, None]
        magnitude = abs(factor) * (abs(first) + abs(second)).sum(-1) + abs(offset)
        assert scores.dtype == np.float32
        np.testing.assert_array_less(abs(scores - (factor * (first + second).sum(-1) + offset)), 1e-5 * magnitude)


def lists(*each):
    return Lists(np.cumsum([0, *map(len, each)]), np.concatenate([np.sort(ids) for ids in each]).astype(np.int64))


def best(table, queries, rows, k, floors=None, excluded=None):
    """Each query's k best (score, id), in order."""
    count = len(queries.offset)
    floors = np.full(count, keys.NONE) if floors is None else floors
    found = np.sort(table.open(queries, excluded=excluded).best(rows, k, floors))[:, ::-1][:, :k]
    return [list(zip(*keys.unpack(row[row != keys.NONE]), strict=True)) for row in found]


def ranked(scores, ids, k, excluded=()):
    """The k best (score, id) of one query, by sorting."""
    order = np.lexsort((ids, -scores))
    order = order[~np.isin(ids[order], excluded)][:k]
    return list(zip(scores[order], ids[order], strict=True))


def assert_methods_agree(table, queries, rows, scores):
    """Every method sees exactly `scores`, of shape (queries, rows)."""
    ids = np.asarray(rows)
    np.testing.assert_array_equal(table.open(queries).score_all(rows), scores)
    owners, places = np.divmod(np.random.default_rng(0).permutation(scores.size)[:200], len(ids))
    np.testing.assert_array_equal(table.open(queries).score_pairs(owners, ids[places]), scores[owners, places])
    last = scores[:, -1:]
    counts = np.stack([(scores > last).sum(1), (scores == last).sum(1)], axis=1)
    np.testing.assert_array_equal(table.open(queries).count(rows, last[:, 0].copy()), counts)
    assert best(table, queries, rows, 5) == [ranked(row, ids, 5) for row in scores]


@every_form
@pytest.mark.parametrize("dimension", [1, 2, 3, 4, 17, 64, 65, 131])
def test_scores_match_the_oracle_in_any_dimension(backend, form, dimension):
    case = Case(form, 9, 37, dimension)
    case.assert_close(case.table(backend).open(case.queries).score_all(range(37)))


def test_long_sums_keep_their_accuracy(backend):
    case = Case(FRACTION, 3, 8, 4096)
    case.assert_close(case.table(backend).open(case.queries).score_all(range(8)))


@every_form
@pytest.mark.parametrize(
    "decades", [(-12, 12), (-12, -11), (11, 12), (-6, -5), (5, 6), (-1.5, -1.4), (1.8, 1.9)], ids=str
)
def test_scores_match_the_oracle_at_extreme_variances(backend, form, decades):
    case = Case(form, 9, 21, 34, decades)
    case.assert_close(case.table(backend).open(case.queries).score_all(range(21)))


def test_large_and_nearly_equal_means_do_not_cancel(backend):
    case = Case(FRACTION, 3, 9, 8, (-7, -6))
    case.mean[:] = 1000 + case.mean / 1000
    case.queries.mean[:] = 1000 + case.queries.mean / 1000
    case.queries.group[:] = 1
    case.assert_close(case.table(backend).open(case.queries).score_all(range(9)))


@every_form
def test_a_pair_has_the_same_bits_in_every_method_and_group(backend, form):
    case = Case(form, 9, 45, 67 if form == WEIGHTED else 18)
    table = case.table(backend)
    scores = table.open(case.queries).score_all(range(45))
    case.mix_groups()
    assert_methods_agree(table, case.queries, range(45), scores)


@pytest.mark.parametrize("decades", [(-12, 12), (-1, 0.5)], ids=str)
def test_a_pair_has_the_same_bits_in_any_batch_and_row_list(backend, decades):
    case = Case(FRACTION, 9, 70, 6, decades)
    table = case.table(backend)
    scores = table.open(case.queries).score_all(range(70))
    for which, rows in [([3], range(31, 66)), ([6, 0, 2], case.random.permutation(70)[:33])]:
        assert_methods_agree(table, case.queries.take(np.array(which)), rows, scores[which][:, rows])


@pytest.mark.usefixtures("gpu_tiles")
@pytest.mark.parametrize(("queries", "rows"), [(1, 1), (2, 257), (9, 255), (16, 256), (17, 513)])
def test_nothing_is_lost_or_repeated_at_the_edges_of_tiles(backend, queries, rows):
    case = Case(WEIGHTED, queries, rows + 3, 3)
    table = case.table(backend)
    scores = table.open(case.queries).score_all(range(rows + 3))
    case.assert_close(scores)
    assert_methods_agree(table, case.queries, range(2, rows + 2), scores[:, 2:-1])


def test_a_scan_of_many_queries_and_rows_matches_the_oracle(backend):
    case = Case(WEIGHTED, 300, 700, 5)
    table = case.table(backend)
    scores = table.open(case.queries).score_all(range(700))
    case.assert_close(scores)
    assert_methods_agree(table, case.queries, range(700), scores)


def test_equal_rows_tie_exactly_and_the_lower_id_wins(backend):
    case = Case(FRACTION, 2, 70_000, 2)
    case.mean[:], case.variance[:] = case.mean[0], case.variance[0]
    table = case.table(backend)
    score = table.open(case.queries).score_pairs(np.arange(2), np.array([0, 69_999]))
    assert table.open(case.queries).count(range(70_000), score).tolist() == [[0, 70_000]] * 2
    assert best(table, case.queries, range(70_000), 3) == [[(each, 0), (each, 1), (each, 2)] for each in score]


@pytest.mark.parametrize("k", [1, 10, 1000, 10_000, 50_000])
def test_best_matches_a_sort_and_leaves_out_what_is_excluded(backend, k):
    case = Case(WEIGHTED, 4, 45_000, 2)
    case.mix_groups()
    table, ids = case.table(backend), case.random.permutation(45_000)[:43_001]
    scores = table.open(case.queries).score_all(ids)
    leaders = ids[np.argsort(-scores)]
    excluded = [leaders[0, :1], leaders[1, :0], leaders[2, :21:2], leaders[3, :-7]]
    expected = [ranked(row, ids, k, out) for row, out in zip(scores, excluded, strict=True)]
    assert best(table, case.queries, ids, k, excluded=lists(*excluded)) == expected


@pytest.mark.parametrize("period", [1, 2048, 9000])
def test_best_finds_leaders_that_lie_together_or_at_a_fixed_stride(backend, period):
    case = Case(DISTANCE, 1, 9000, 1)
    rows = np.arange(9000)
    case.mean[:, 0], case.variance[:] = 100 + rows % period * 9 - rows / 1000, 1
    table = case.table(backend)
    (scores,) = table.open(case.queries).score_all(range(9000))
    assert best(table, case.queries, range(9000), 12) == [ranked(scores, rows, 12)]


@pytest.mark.parametrize("rows", [50, 5000])
def test_best_returns_only_what_lies_above_the_floor(backend, rows):
    case = Case(WEIGHTED, 9, rows, 3)
    table = case.table(backend)
    full = best(table, case.queries, range(rows), 20)
    kept = [0, 1, 2, 7, 9, 10, 11, 12, 19]
    scores, ids = map(np.array, zip(*(row[n] for row, n in zip(full, kept, strict=True)), strict=True))
    floors = keys.pack(scores.view(np.int32).astype(np.int64), ids)
    expected = [row[: min(n, 10)] for row, n in zip(full, kept, strict=True)]
    assert best(table, case.queries, range(rows), 10, floors) == expected


def test_counts_take_infinite_thresholds_and_repeated_rows(backend):
    case = Case(WEIGHTED, 2, 4, 3)
    counts = case.table(backend).open(case.queries).count(np.array([3, 3, 0]), np.float32([-np.inf, np.inf]))
    assert counts.tolist() == [[3, 0], [0, 0]]


def test_a_form_that_the_kernels_do_not_know_is_refused(backend):
    case = Case(DISTANCE, 2, 5, 3)
    with pytest.raises(Exception, match="unknown form" if backend.name == "cpu" else "unknown form|^\\(<"):
        case.table(backend).open(case.queries._replace(form=3)).score_all(range(5))


def test_empty_inputs_give_empty_results(backend):
    case = Case(WEIGHTED, 2, 5, 3)
    table, nothing = case.table(backend), np.empty(0, np.int64)
    assert table.open(case.queries).score_pairs(nothing, nothing).shape == (0,)
    assert [part.shape for part in table.gather(nothing)] == [(0, 3), (0, 3)]
    assert backend.wrap(case.mean[:0], case.variance[:0]).shape == (0, 3)
    for queries, rows in [(case.queries, range(2, 2)), (case.queries, nothing), (case.queries.take(nothing), range(5))]:
        count = len(queries.offset)
        assert table.open(queries).score_all(rows).shape == (count, len(rows))
        assert table.open(queries).count(rows, queries.offset).tolist() == [[0, 0]] * count
        assert best(table, queries, rows, 3) == [[]] * count


@pytest.mark.parametrize("dimension", [1, 8, 11])
def test_rows_read_back_as_written_and_a_copy_is_independent(backend, dimension):
    case = Case(WEIGHTED, 2, 12, dimension)
    table, order = backend.allocate(9, dimension), case.random.permutation(9)
    table.write(MEAN, range(4), case.mean[:4])
    table.write(MEAN, range(4, 9), case.mean[4:9])
    table.write(VARIANCE, order, case.variance[order])
    grown = table.copy(12)
    for part, values in [(MEAN, case.mean), (VARIANCE, case.variance)]:
        grown.write(part, range(9, 12), values[9:])
    case.assert_close(grown.open(case.queries).score_all(range(12)))
    grown.copy(12).write(MEAN, range(12), -case.mean)
    ids = np.array([8, 0, 8, 11])
    assert (table.shape, grown.shape) == ((9, dimension), (12, dimension))
    np.testing.assert_array_equal(grown.gather(ids), (case.mean[ids], case.variance[ids]))
    assert all(part.flags.c_contiguous for part in grown.gather(ids))


def test_a_large_read_only_array_is_written_whole(backend):
    values = np.arange(4_400_000, dtype=np.float32).reshape(-1, 11)
    values.flags.writeable = False
    table = backend.allocate(*values.shape)
    table.write(MEAN, range(len(values)), values)
    table.write(VARIANCE, np.arange(len(values))[::-1].copy(), values)
    np.testing.assert_array_equal(table.gather(np.arange(len(values))), (values, values[::-1]))


def test_threads_may_load_and_scan_at_once(backend):
    def load_and_scan(dimension):
        case = Case(FRACTION, 3, 100, dimension)
        case.assert_close(case.table(backend).open(case.queries).score_all(range(100)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_and_scan, range(1, 9)))


def test_a_working_device_passes_its_check_and_reports_its_memory(backend):
    table = backend.allocate(1000, 8)
    backend.check()
    used, available = backend.memory()
    assert used >= 2 * 4 * np.prod(table.shape)
    assert available > 0
