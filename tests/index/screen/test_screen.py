"""The screen against the direct kernel, whose answers it must repeat bit for bit on any model."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gausscore_server.index.screen.codes import Codebook
from gausscore_server.index.screen.screen import allocate_codes, build_screen
from gausscore_server.index.table import SCREEN, indexable
from gausscore_server.kernels import keys
from gausscore_server.kernels.cpu import screen as cpu_kernel
from gausscore_server.ops.steps import complete
from tests.index.cases import KINDS, TROUBLES, Case, clones, one_row, outliers, two_variances, unlike_queries
from tests.kernels.backends import opened

every_kind = pytest.mark.parametrize("kind", KINDS, ids="-".join)
one_kind_a_form = pytest.mark.parametrize("kind", KINDS[3:], ids="-".join)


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


def assert_intervals_hold(case, sample, has_head=True):
    scores = opened("cpu").wrap(*case.rows).open(case.queries).score_all(range(len(case.rows.mean)))
    lower, upper, head_upper = case.intervals(sample, has_head)
    assert np.isfinite(scores).all()
    assert not (lower > scores).any()
    assert not (upper < scores).any()
    assert not (head_upper < scores).any()
    with np.errstate(all="ignore"):
        return upper - lower, scores


@settings(max_examples=400)
@given(cases(st.just(96), st.just(8), [1, 2, 3, 17, 40, 260]), st.sampled_from([1, 8, 96]), st.booleans())
def test_the_interval_holds_the_direct_score(case, sample, has_head):
    assume(case.bounded)
    assert_intervals_hold(case, sample, has_head)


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

    assert np.isfinite(assert_intervals_hold(Case(KINDS[3], 2, 1, 64, [lopsided]), 2, False)[0]).all()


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
def test_a_short_head_settles_most_rows_of_a_table_with_few_directions(kind):
    def flat(random, *sides):
        mixing = random.normal(size=(3, 32))
        for each in sides:
            each.mean[:], each.variance[:] = each.mean[:, :3] @ mixing + each.mean / 20, 1

    case = Case(kind, 2000, 8, 32, [flat])
    codebook, (lower, _, head_upper) = Codebook.fit(case.typical, *case.rows, has_head=True), case.intervals(2000)
    assert codebook.head <= codebook.length / 2
    assert np.mean(head_upper < lower.max(1, keepdims=True)) > 0.5


@every_kind
def test_no_two_neighbouring_weights_can_saturate_a_16_bit_sum(kind):
    case = Case(kind, 96, 200, 16, [unlike_queries])
    weights = Codebook.fit(case.typical, *case.rows).probe(case.queries).weights.astype(int).reshape(-1, 2)
    assert max(abs(weights).max(), abs(weights.sum(1)).max()) in (127, 128)


@settings(max_examples=100)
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


def test_scores_that_rise_from_row_to_row_leave_most_rows_unscored(scored):
    def rising(random, rows, typical, asked):
        rows.mean[:] *= np.linspace(3, 0, len(rows.mean))[:, None] / np.linalg.norm(rows.mean, axis=1, keepdims=True)
        rows.variance[:], asked.mean[:], asked.variance[:], typical.mean[:] = 1, 0, 1, 0

    case, rows = Case(KINDS[3], 30_000, 100, 16, [rising]), range(30_000)
    found = case.screened(opened("cpu")).best(rows, 1, np.full(100, keys.NONE))
    assert (keys.unpack(found.max(1))[1] > 29_900).all()
    assert sum(scored) < 0.4 * 100 * len(rows)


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
def test_even_a_screen_of_short_rows_takes_about_the_memory_that_its_build_claims(device, kind, dimension):
    if device == "cuda":
        pytest.importorskip("triton")
    case, backend = Case(kind, 8, 1, dimension), opened(device)
    count = 1 << 19 if backend.name != "cpu" else 8192  # an interpreter's tile of spare rows is large
    table = backend.allocate(count, dimension)
    codes = allocate_codes(table, count, Codebook.fit(case.typical, *case.rows))
    size = codes.nbytes if device == "cpu" else codes.codes.nbytes + codes.extras.nbytes
    assert size < 1.1 * indexable(table).index_needs[SCREEN]
