"""The screen against the direct kernel, whose answers it must repeat bit for bit on any model."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gausscore_server.index.screen.codes import Codebook
from gausscore_server.index.screen.screen import allocate_codes, build_screen
from gausscore_server.index.table import SCREEN, indexable
from gausscore_server.kernels import keys, ranges
from gausscore_server.kernels.cpu import screen as cpu_kernel
from gausscore_server.kernels.interface import MEAN, VARIANCE, Lists
from gausscore_server.kernels.screen import exact_bound, with_remainders
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import SIMILARITIES, Scoring
from gausscore_server.ops.steps import complete
from tests.kernels.backends import opened

KINDS = [(name, "item") for name in SIMILARITIES] + [("kl", "tail"), ("expected_likelihood", "head")]
every_kind = pytest.mark.parametrize("kind", KINDS, ids="-".join)
one_kind_a_form = pytest.mark.parametrize("kind", KINDS[3:], ids="-".join)


def clones(random, rows, typical, asked):
    for part in rows:
        part[::3] = part[0]


def near_ties(random, rows, typical, asked):
    for part in rows:
        part[::2] = part[0] * (1 + random.integers(-2, 3, part[::2].shape) * 2.0**-23)


def one_row(random, rows, typical, asked):
    """Nothing to quantise and no remainder, so only the margin for rounding is left."""
    for part in rows:
        part[:] = part[0]


def one_variance(random, rows, typical, asked):
    rows.variance[:] = rows.variance[0]


def two_variances(random, rows, typical, asked):
    """The same in all dimensions, where Cauchy-Schwarz is an equality."""
    for each in (rows, typical, asked):
        each.variance[:] = random.choice([1, 10 ** random.uniform(0, 4)], (len(each.mean), 1))


def outliers(random, rows, typical, asked):
    for part in rows:
        part[random.random(part.shape) < 0.01] *= 10 ** random.uniform(-9, 9)


def wide_variances(random, rows, typical, asked):
    decades = random.uniform(1, 12)
    for each in (rows, typical, asked):
        each.variance[:] *= 10 ** random.uniform(-decades, decades, each.mean.shape)


def zero_variances(random, rows, typical, asked):
    for each in [(rows,), (asked,), (typical,), (typical, asked)][random.integers(4)]:
        each.variance[random.random(each.mean.shape) < random.choice([0.1, 1])] = 0


def unlike_sides(random, rows, typical, asked):
    rows.variance[:] *= 10 ** random.uniform(-30, 30)


def unlike_queries(random, rows, typical, asked):
    for part in asked:
        part *= 10 ** random.uniform(-4, 4, (len(part), 1))


def large_means(random, rows, typical, asked):
    shift = 10 ** random.uniform(2, 7)
    for each in (rows, typical, asked):
        each.mean[:] = each.mean * 1e-3 + shift


def other_units(random, rows, typical, asked):
    unit = 10 ** random.uniform(-21, 15)
    for each in (rows, typical, asked):
        each.mean[:], each.variance[:] = each.mean * unit, each.variance * unit**2


TROUBLES = [
    *(clones, near_ties, one_row, one_variance, two_variances, outliers, wide_variances),
    *(zero_variances, unlike_sides, unlike_queries, large_means, other_units),
]


class Case:
    """Random rows, with typical queries and asked ones, after `troubles` have been at them."""

    def __init__(self, kind, rows, queries, dimension, troubles=(), scale=1.0, seed=0):
        self.random = random = np.random.default_rng(seed)
        drawn = [
            Gaussians(random.normal(size=(count, dimension)), random.uniform(0.5, 1.5, (count, dimension)))
            for count in (rows, 8, queries)
        ]
        relation = Gaussians(random.normal(size=(1, dimension)), random.uniform(0.1, 1, (1, dimension)))
        for trouble in troubles:
            trouble(random, *drawn)
        with np.errstate(over="ignore"):
            self.rows, *sides, relation = (Gaussians(*np.float32(each)) for each in (*drawn, relation))
        extent, scoring = ranges.empty_extent(dimension), Scoring(kind[0], scale=scale)
        for part in (MEAN, VARIANCE):
            ranges.widen(extent[part], self.rows[part])

        def prepare(given):
            if kind[1] == "item":
                return scoring.prepare_pair(given, extent)
            relations = Gaussians(*np.repeat(relation, len(given.mean), 1))
            return scoring.prepare_triple(kind[1], given, relations, extent)

        typical, asked = map(prepare, sides)
        self.typical, self.queries, self.bounded = typical.queries, asked.queries, asked.bounded.all()

    def intervals(self, sample):
        """Each pair's bounds, from a codebook that has seen only the first `sample` rows."""
        codebook = Codebook.fit(self.typical, *(part[:sample] for part in self.rows))
        (row_codes, row_extras), probes = codebook.encode(*self.rows), codebook.probe(self.queries)
        dots = (probes.weights.astype(np.int32) @ row_codes.T.astype(np.int32)).astype(np.float32)
        bounds, row = [], row_extras.T
        for factors in probes.extras.T.reshape(2, 6, -1, 1)[::-1]:
            bound = exact_bound(fma, dots, row, factors)
            bounds.append(with_remainders(fma, bound, row[3:], factors[4:]) if len(row) > 3 else bound)
        return bounds

    def screened(self, backend, excluded=None):
        """A scan of the asked queries through a screen."""
        table = backend.wrap(*self.rows)
        return complete(build_screen(table, self.typical)).open(table.open(self.queries, excluded=excluded))

    def assert_same_answers(self, backend, rows, k):
        """At thresholds and floors that are rows' own scores, and with some of the best rows excluded."""
        scores, random = backend.wrap(*self.rows).open(self.queries).score_all(rows), self.random
        ordered = np.sort(keys.pack(scores.view(np.int32).astype(np.int64), np.array(rows)))[:, ::-1]
        count = len(scores)
        places = (len(rows) ** random.random(count)).astype(int) - 1  # mostly near the top, as targets are
        thresholds = keys.unpack(ordered[np.arange(count), places])[0]
        expected = np.stack([(scores > thresholds[:, None]).sum(1), (scores == thresholds[:, None]).sum(1)], axis=1)
        banned = (random.random(ordered.shape) < 0.3) & (np.arange(len(rows)) < 20)
        ids = [np.sort(keys.unpack(row[out])[1]) for row, out in zip(ordered, banned, strict=True)]
        scan = self.screened(backend, Lists(np.cumsum([0, *map(len, ids)]), np.concatenate(ids)))
        np.testing.assert_array_equal(scan.count(rows, thresholds), expected)
        some = ordered[np.arange(count), places]
        for floors in (some, np.where(random.random(count) < 0.7, keys.NONE, some)):
            found = np.sort(scan.best(rows, k, floors))[:, ::-1][:, :k]
            for got, row, out, floor in zip(found, ordered, banned, floors, strict=True):
                assert got[got != keys.NONE].tolist() == row[~out & (row > floor)][:k].tolist()


def fma(a, b, c):
    return (np.float64(a) * b + c).astype(np.float32)


def cases(rows, queries, dimensions):
    return st.builds(
        Case,
        st.sampled_from(KINDS),
        rows,
        queries,
        st.sampled_from(dimensions),
        st.lists(st.sampled_from(TROUBLES), max_size=3),
        st.sampled_from([1.0, 1.0, -1.0, 0.3, -1e-20, 1e-20, 1e20]),
        st.integers(0, 2**32),
    )


def assert_intervals_hold(case, sample):
    scores = opened("cpu").wrap(*case.rows).open(case.queries).score_all(range(len(case.rows.mean)))
    lower, upper = case.intervals(sample)
    assert np.isfinite(scores).all()
    assert not (lower > scores).any()
    assert not (upper < scores).any()
    with np.errstate(all="ignore"):
        return upper - lower, scores


@settings(max_examples=600)
@given(cases(st.just(96), st.just(8), [1, 2, 3, 17, 64, 131]), st.sampled_from([1, 8, 96]))
def test_the_interval_holds_the_direct_score(case, sample):
    assume(case.bounded)
    assert_intervals_hold(case, sample)


@every_kind
@pytest.mark.parametrize("troubles", [(), (one_row,), (two_variances,)], ids=["plain", "one_row", "two_variances"])
def test_the_interval_holds_in_thousands_of_dimensions(kind, troubles):
    widths, _ = assert_intervals_hold(Case(kind, 8, 4, 4096, troubles), 8)
    assert np.isfinite(widths).all()


def test_the_interval_covers_the_rounding_of_weights_beside_a_far_larger_one():
    """Two rows, whose codes miss nothing, against small weights that all round to zero."""

    def lopsided(random, rows, typical, asked):
        rows.mean[:], rows.mean[:, 0], rows.variance[:] = [[1e-3], [-1e-3]], [1, -1], 0
        for each in (typical, asked):
            each.mean[:], each.mean[:, 0], each.variance[:] = 0.03, 1, 0

    assert np.isfinite(assert_intervals_hold(Case(KINDS[3], 2, 1, 64, [lopsided]), 2)[0]).all()


@every_kind
def test_the_largest_integer_product_does_not_overflow(kind):
    """Two rows put every code at ±127, and equal dimensions put every weight of a feature at its limit."""

    def alike(random, *sides):
        for each in sides:
            each.mean[:], each.variance[:] = each.mean[:, :1], each.variance[:, :1]

    widths, _ = assert_intervals_hold(Case(kind, 2, 8, 4096, [alike]), 2)
    assert np.isfinite(widths).all()


@every_kind
@pytest.mark.parametrize("shift", [0, 10_000])
def test_intervals_are_narrow_beside_the_spread_of_the_scores_wherever_the_means_lie(kind, shift):
    def moved(random, *sides):
        for each in sides:
            each.mean[:] += shift

    widths, scores = assert_intervals_hold(Case(kind, 500, 8, 50, [moved]), 500)
    assert np.median(widths) < np.median(scores.std(1))


@pytest.mark.parametrize("kind", KINDS[:2], ids="-".join)
def test_an_exact_expansion_settles_nothing_for_a_query_that_it_does_not_cover(kind):
    case = Case(kind, 96, 8, 17)
    case.queries.a[3, 5] = 1e-30
    widths, _ = assert_intervals_hold(case, 96)
    assert np.isnan(widths).all(1).tolist() == [q == 3 for q in range(8)]


@every_kind
def test_an_extreme_row_in_the_sample_widens_no_other_rows_interval(kind):
    def one_outlier(random, rows, typical, asked):
        rows.mean[7] *= 1e6

    plain, wide = (assert_intervals_hold(Case(kind, 500, 8, 50, each), 500)[0] for each in ([], [one_outlier]))
    assert np.median(wide[:, 8:]) < 1.5 * np.median(plain)


@every_kind
def test_no_two_neighbouring_weights_can_saturate_a_16_bit_sum(kind):
    case = Case(kind, 96, 200, 16, [unlike_queries])
    weights = Codebook.fit(case.typical, *case.rows).probe(case.queries).weights.astype(int).reshape(-1, 2)
    assert max(abs(weights).max(), abs(weights.sum(1)).max()) in (127, 128)


@settings(max_examples=150)
@given(cases(st.integers(1, 2500), st.sampled_from([1, 2, 5, 11, 12]), [1, 3, 16, 17, 67]), st.data())
def test_ranks_and_top_k_are_the_direct_kernels_on_the_cpu(case, data):
    assume(case.bounded)
    count = len(case.rows.mean)
    first = data.draw(st.integers(0, min(count - 1, 70)))
    stop = count - data.draw(st.integers(0, min(count - 1 - first, 70)))
    case.assert_same_answers(opened("cpu"), range(first, stop), data.draw(st.sampled_from([1, 2, 5, 3000])))


def test_long_rows_and_scans_on_many_threads_agree_too(monkeypatch):
    monkeypatch.setattr("gausscore_server.kernels.cpu.cores.count", lambda: 3)
    Case(KINDS[5], 3000, 40, 100, [outliers]).assert_same_answers(opened("cpu"), range(5, 2990), 2)
    Case(KINDS[4], 3000, 40, 200).assert_same_answers(opened("cpu"), range(5, 2990), 2)


def test_more_queries_than_a_tile_takes_agree_too():
    Case(KINDS[4], 3000, 600, 5, [clones]).assert_same_answers(opened("cpu"), range(3000), 3)


@one_kind_a_form
@pytest.mark.parametrize(
    ("troubles", "scale"),
    [((clones,), 1.0), ((outliers, unlike_queries), -0.3)],
    ids=["clones", "outliers"],
)
def test_ranks_and_top_k_are_the_direct_kernels_on_the_gpu(kind, troubles, scale):
    pytest.importorskip("triton")
    case = Case(kind, 900, 9, 3, troubles, scale)
    assert case.bounded
    case.assert_same_answers(opened("cuda"), range(13, 890), 1)


def test_on_the_gpu_a_batch_of_mixed_groups_is_screened_and_its_queries_are_uploaded_once(monkeypatch):
    launches = pytest.importorskip("gausscore_server.kernels.cuda.launches")
    case, uploaded, as_quads = Case(KINDS[4], 900, 11, 4), [], launches.as_quads
    case.queries.group[[3, 7]] = 1
    case.assert_same_answers(opened("cuda"), range(900), 2)
    table = opened("cuda").wrap(*case.rows)
    screen, direct = complete(build_screen(table, case.typical)), table.open(case.queries)
    monkeypatch.setattr(launches, "as_quads", lambda queries: uploaded.append(queries.group[0]) or as_quads(queries))
    top = direct.score_all(range(900)).max(1)
    assert screen.open(direct).count(range(900), top).tolist() == [[0, 1]] * 11
    assert sorted(uploaded) == sorted(set(case.queries.group))


@pytest.mark.parametrize("queries", [1, 70])
def test_the_gpus_own_tiles_give_the_same_counts_over_several_steps_of_features(queries, monkeypatch):
    device = pytest.importorskip("gausscore_server.kernels.cuda.device")
    fitted = device.Interpreter.fit
    monkeypatch.setattr(
        device.Interpreter, "fit", lambda self, tile, *job: tile if tile.queries > 1 else fitted(self, tile, *job)
    )
    case, rows = Case(KINDS[4], 300, queries, 22), range(7, 298)
    scores = opened("cpu").wrap(*case.rows).open(case.queries).score_all(rows)
    thresholds = np.sort(scores)[:, -41:-39].mean(1)
    counts, failed = case.screened(opened("cuda")).batches[0][1].try_count(rows, thresholds)
    assert not len(failed)
    assert counts.tolist() == [[40, 0]] * queries


@pytest.fixture
def scored(monkeypatch):
    """How many pairs each thread of the CPU's screened scans has scored."""
    pairs, kernel = [], cpu_kernel.screen
    monkeypatch.setattr(cpu_kernel, "screen", lambda *arguments: pairs.append(kernel(*arguments)))
    return pairs


@every_kind
def test_an_ordinary_model_has_nearly_all_its_rows_settled_unscored(kind, scored):
    case, rows = Case(kind, 20_000, 16, 32), range(20_000)
    table = opened("cpu").wrap(*case.rows)
    scan, thresholds = case.screened(opened("cpu")), np.sort(table.open(case.queries).score_all(rows))[:, -50].copy()
    assert scan.count(rows, thresholds).tolist() == [[49, 1]] * 16
    assert 16 <= sum(scored) < 0.03 * 16 * len(rows)
    scan.best(rows, 2, np.full(16, keys.NONE))
    assert sum(scored) < 0.15 * 16 * len(rows)  # each thread's first rows give its first floors


def test_a_query_scores_whole_tiles_among_clones_and_is_screened_again_past_them(scored):
    def clones_first(random, rows, typical, asked):
        for part in rows:
            part[:2000] = part[0]
        asked.mean[:], asked.variance[:] = rows.mean[0], rows.variance[0]

    case, rows = Case(KINDS[0], 10_000, 1, 32, [clones_first]), range(10_000)
    table = opened("cpu").wrap(*case.rows)
    threshold = table.open(case.queries).score_all(range(1))[0]
    assert case.screened(opened("cpu")).count(rows, threshold).tolist() == [[0, 2000]]
    assert 1800 < sum(scored) < 3500


def test_on_the_gpu_just_the_queries_that_leave_many_rows_in_doubt_are_scanned_directly():
    pytest.importorskip("triton")
    backend = opened("cuda")
    case, rows = Case(KINDS[4], 900, 4, 4, [clones]), range(900)
    scores = backend.wrap(*case.rows).open(case.queries).score_all(rows)
    top = scores.max(1)
    assert (top > scores[:, 0]).all()
    ((_, batch),) = case.screened(backend).batches
    counts, failed = batch.try_count(rows, np.where([True, False, True, False], top, scores[:, 0]))
    assert failed.tolist() == [1, 3]
    assert counts[[0, 2]].tolist() == [[0, 1]] * 2
    floors = keys.pack(top.view(np.int32).astype(np.int64), 900)
    floors[2] = keys.NONE
    found, failed = batch.try_best(rows, 3, floors)
    assert failed.tolist() == [2]
    assert (found[2] == keys.NONE).all()
    assert keys.unpack(found.max(1))[1][[0, 1, 3]].tolist() == scores.argmax(1)[[0, 1, 3]].tolist()


@one_kind_a_form
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dimension", [16, 17])
def test_a_screen_takes_no_more_memory_than_its_build_claims(device, kind, dimension):
    if device == "cuda":
        pytest.importorskip("triton")
    case, backend = Case(kind, 8, 1, dimension), opened(device)
    count = 1 << 19 if backend.name != "cpu" else 8192  # an interpreter's tile of spare rows is large
    table = backend.allocate(count, dimension)
    codes = allocate_codes(table, count, Codebook.fit(case.typical, *case.rows))
    assert codes.codes.nbytes + codes.extras.nbytes < 1.02 * indexable(table).index_needs[SCREEN]
