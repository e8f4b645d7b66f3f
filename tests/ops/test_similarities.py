"""Similarities and their gradients through a real server, against `torch.distributions` in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from gausscore import Gaussian, InvalidArgument
from tests.oracle import PAIR_KINDS, TRIPLE_KINDS, triple_tolerance
from tests.torch_oracle import draw, gradients_of, scores_of

KINDS = [(3, kind) for kind in TRIPLE_KINDS] + [(2, kind) for kind in PAIR_KINDS]
ONE = Gaussian([[0.0, 0.0]], [[1.0, 1.0]])
LAYOUTS = {
    "row-wise": [(5,), (5,), (5,)],
    "single": [(), (), ()],
    "own tails": [(3, 1), (3, 1), (3, 4)],
    "own heads": [(3, 4), (3, 1), (3, 1)],
    "shared tails": [(3, 1), (3, 1), (1, 20)],
    "shared heads": [(20,), (3, 1), (3, 1)],
    "shared relations": [(3, 1), (1, 4), (3, 1)],
    "full": [(2, 3, 1, 1), (2, 1, 2, 1), (2, 1, 1, 4)],
}


def score(client, operands, **options):
    return (client.similarity if len(operands) == 3 else client.pair_similarity)(*operands, **options)


def differentiate(client, operands, weights, **options):
    call = client.similarity_gradients if len(operands) == 3 else client.pair_similarity_gradients
    found = call(*operands, weights, **options)
    return [found[name] for name in (("head", "relation", "tail") if len(operands) == 3 else ("query", "item"))]


def assert_gradients(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        for part, reference in zip(ours, theirs, strict=True):
            assert part.shape == reference.shape
            np.testing.assert_allclose(part, reference, rtol=tolerance, atol=tolerance * np.abs(reference).max())


def test_a_worked_example_gives_each_formula(client):
    # head − tail is N(2, 3), and the relation N(1, 4).
    h, r, t = Gaussian([3], [1]), Gaussian([1], [4]), Gaussian([1], [2])
    q = Gaussian([2], [3])
    kl, likelihood = -(3 / 4 + 1 / 4 - 1 + math.log(4 / 3)) / 2, -(1 / 7 + math.log(7 * 2 * math.pi)) / 2
    assert client.similarity(h, r, t, kind="kl") == pytest.approx(kl, rel=1e-14)
    assert client.similarity(h, r, t, kind="expected_likelihood") == pytest.approx(likelihood, rel=1e-14)
    pairs = [kl, -(4 / 3 + 1 / 3 - 1 + math.log(3 / 4)) / 2, likelihood, -(1 + (2 - math.sqrt(3)) ** 2)]
    assert [client.pair_similarity(q, r, kind=kind) for kind in PAIR_KINDS] == pytest.approx(pairs, rel=1e-14)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_the_oracle_on_each_back_end(device_client, layout):
    operands = draw(LAYOUTS[layout], 5)
    for kind in TRIPLE_KINDS:
        scores, expected = device_client.similarity(*operands, kind=kind), scores_of(operands, kind)
        assert (scores.shape, scores.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(scores, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "kind"), KINDS)
def test_every_kind_and_its_gradients_match_the_oracle_on_each_back_end(device_client, count, kind, dtype):
    operands, tolerance = draw([(3, 1), (1, 4), (3, 4)][:count], 5, dtype), 100 * np.finfo(dtype).eps
    weights = np.random.default_rng(1).normal(size=(3, 4))
    scores = score(device_client, operands, kind=kind)
    assert scores.dtype == dtype
    np.testing.assert_allclose(scores, scores_of(operands, kind), rtol=tolerance)
    found = differentiate(device_client, operands, weights, kind=kind)
    assert {part.dtype for gradient in found for part in gradient} == {np.dtype(dtype)}
    assert_gradients(found, gradients_of(operands, kind, weights), tolerance)


@given(st.data(), st.sampled_from(KINDS), st.sampled_from([np.float32, np.float64]), st.sampled_from([1, 7, 65, 300]))
def test_any_broadcast_and_any_form_of_spread_match_the_oracle(client, data, case, dtype, dimension):
    count, kind = case
    shapes = data.draw(mutually_broadcastable_shapes(num_shapes=count, max_dims=4, max_side=4))
    operands = []
    for each in draw(shapes.input_shapes, dimension, dtype):
        form = data.draw(st.sampled_from(["variance", "log_variance", "std"]))
        kept = tuple(slice(data.draw(st.sampled_from([None, 1]))) for _ in each.mean.shape)
        operands.append(Gaussian(each.mean, **{form: each.spread[kept]}))
    weights, tolerance = np.random.default_rng(1).normal(size=shapes.result_shape), 1000 * np.finfo(dtype).eps
    scores = score(client, operands, kind=kind)
    assert scores.shape == shapes.result_shape
    np.testing.assert_allclose(scores, scores_of(operands, kind), rtol=tolerance, atol=tolerance)
    found = differentiate(client, operands, weights, kind=kind)
    assert_gradients(found, gradients_of(operands, kind, weights), tolerance)


@pytest.mark.parametrize(("count", "kind"), KINDS)
def test_inexact_drops_the_constant_and_nothing_else(client, count, kind):
    operands = draw([(4,)] * count, 6)
    constant = {"expected_likelihood": -3 * math.log(2 * math.pi), "wasserstein": 0}.get(kind, 3)
    gap = score(client, operands, kind=kind) - score(client, operands, kind=kind, exact=False)
    np.testing.assert_allclose(gap, constant, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shapes", [[(70,)] * 3, [(70, 1), (70, 1), (1, 50)], [(1, 50), (70, 1), (70, 1)]])
def test_a_row_alone_scores_bit_for_bit_as_in_a_batch(client, shapes, dtype):
    operands = draw(shapes, 70, dtype)
    max(operands, key=lambda each: len(each.mean)).spread[-1] *= 1e9  # so that the batch has another range
    alone = [Gaussian(each.mean[3:4], each.spread[3:4]) if len(each.mean) > 1 else each for each in operands]
    for kind in TRIPLE_KINDS:
        assert np.array_equal(client.similarity(*alone, kind=kind), client.similarity(*operands, kind=kind)[3:4])


@pytest.mark.parametrize("dimension", [1, 4096])
@pytest.mark.parametrize(("count", "kind"), KINDS)
def test_scores_hold_and_gradients_stay_finite_at_extreme_variances(client, count, kind, dimension):
    spreads = np.array([1e-12, 1, 1e12], np.float32)
    shapes = [(3, 1, 1), (1, 3, 1), (1, 1, 3)][:count]
    operands = [Gaussian(each.mean, spreads.reshape(*each.mean.shape[:-1], 1)) for each in draw(shapes, dimension)]
    expected = scores_of(operands, kind)
    np.testing.assert_allclose(score(client, operands, kind=kind), expected, rtol=1e-5, atol=1e-5 * 56 * dimension)
    logs, weights = (
        [Gaussian(each.mean, log_variance=np.log(each.spread)) for each in operands],
        np.ones(expected.shape),
    )
    assert_gradients(differentiate(client, logs, weights, kind=kind), gradients_of(logs, kind, weights), 1e-4)
    full = [Gaussian(each.mean, np.broadcast_to(each.spread, each.mean.shape)) for each in operands]
    assert all(np.isfinite(part).all() for each in differentiate(client, full, weights, kind=kind) for part in each)


@given(st.sampled_from(list(LAYOUTS.values())), st.sampled_from(TRIPLE_KINDS), st.integers(1, 4096), st.integers(0, 12))
def test_float32_scores_keep_their_error_bound_however_the_variances_mix(client, shapes, kind, dimension, decades):
    random, operands = np.random.default_rng(dimension), draw(shapes, dimension)
    for each in operands:
        each.spread[...] = 10 ** random.uniform(-decades, decades, each.spread.shape)
    error = np.abs(client.similarity(*operands, kind=kind) - scores_of(operands, kind))
    assert (error <= triple_tolerance(kind, *operands)).all()


def test_large_and_nearly_equal_means_do_not_cancel(device_client):
    operands = [Gaussian(np.full(8, mean, np.float32), np.float32(1e-6)) for mean in (1000.001, 0, 1000.002)]
    np.testing.assert_allclose(device_client.similarity(*operands), scores_of(operands, "kl"), rtol=1e-5)


def test_a_point_has_a_finite_gradient_with_respect_to_its_std(client):
    query, item = (
        Gaussian(np.zeros(1, np.float32), std=np.zeros(1, np.float32)),
        Gaussian(np.ones(1, np.float32), std=3),
    )
    found = client.pair_similarity_gradients(query, item, 1.0, kind="wasserstein")
    np.testing.assert_allclose([found["query"].spread[0], found["item"].spread], [6, -6])


def test_an_infinite_gradient_is_refused_unless_it_is_frozen(client):
    query, item = Gaussian([0.0], [0.0]), Gaussian([1.0], [9.0])
    with pytest.raises(InvalidArgument, match=r"gradient of query.spread\[0\] is not finite"):
        client.pair_similarity_gradients(query, item, 1.0, kind="wasserstein")
    found = client.pair_similarity_gradients(query, item, 1.0, kind="wasserstein", frozen=["query.spread"])
    assert (found["query"].mean.tolist(), found["query"].spread, found["item"].spread.tolist()) == ([2], None, [-1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_strided_tensors_are_computed_in_float32(client, dtype):
    operands = [
        Gaussian(*(torch.tensor(part, dtype=dtype).T[::2] for part in (each.mean, each.spread)))
        for each in draw([(6,)] * 3, 8)
    ]
    scores = client.similarity(*operands)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, scores_of(operands, "kl"), rtol=1e-5)


@pytest.mark.parametrize("dimension", [1, 3])
def test_one_spread_a_row_is_spherical_and_has_one_gradient_a_row(client, dimension):
    query, item = draw([(4,), (4,)], dimension)
    spherical = [Gaussian(query.mean, query.spread[:, :1]), item]
    found = client.pair_similarity_gradients(Gaussian(query.mean, query.spread[:, 0]), item, np.ones(4))
    np.testing.assert_allclose(found["query"].spread, gradients_of(spherical, "kl", np.ones(4))[0][1][:, 0], rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scores_and_weights_larger_than_a_message_stream(client, dtype):
    operands = draw([(40, 1), (1, 14_000)], 2, dtype)
    weights = np.random.default_rng(1).uniform(size=(40, 14_000))
    np.testing.assert_allclose(client.pair_similarity(*operands), scores_of(operands, "kl"), rtol=1e-5, atol=1e-5)
    assert_gradients(differentiate(client, operands, weights), gradients_of(operands, "kl", weights), 1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_zero_variances_are_refused_exactly_where_the_formula_is_undefined(device_client, dtype):
    h, r, t = operands = draw([(2, 1), (2, 1), (2, 3)], 4, dtype)
    h.spread[0, 0, 2] = t.spread[1, 1, 2] = 0
    np.testing.assert_allclose(device_client.similarity(*operands), scores_of(operands, "kl"), rtol=1e-5)
    t.spread[0, 1, 2] = 0
    with pytest.raises(InvalidArgument, match=r"head.variance\[0, 0, 2\] and tail.variance\[0, 1, 2\]") as caught:
        device_client.similarity(*operands)
    assert (caught.value.field, caught.value.index) == ("head.variance", (0, 0, 2))
    r.spread[1, 0, 3] = 0
    with pytest.raises(InvalidArgument, match=r"zero at relation.variance\[1, 0, 3\]; kl needs it to be positive"):
        device_client.similarity(*operands)
    assert np.isfinite(device_client.similarity(*operands, kind="expected_likelihood")).all()
    r.spread[0, 0, 2] = 0
    with pytest.raises(InvalidArgument, match="needs their sum to be positive"):
        device_client.similarity(*operands, kind="expected_likelihood")


def single(mean, variance):
    return Gaussian(np.array(mean, np.float32), np.array(variance, np.float32))


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        (draw([(2,), (3,), (2,)], 2), {}, r"do not broadcast together: head \(2,\), relation \(3,\)"),
        ([ONE, Gaussian([0.0], [1.0])], {}, "item has 1 dimensions and query has 2"),
        ([ONE, Gaussian(np.empty((0, 2)), 1.0)], {}, "item has shape .* no rows"),
        ([ONE, ONE, Gaussian([[0.0, np.nan]], 1.0)], {}, r"tail.mean\[0, 1\] is nan"),
        ([ONE, ONE, Gaussian([[0.0, 0.0]], [[1.0, -0.2]])], {}, r"tail.variance\[0, 1\] is -0.2"),
        ([ONE, Gaussian([[0.0, 0.0]], log_variance=[0, -1e4])], {}, r"zero at item.log_variance\[1\]"),
        ([ONE, ONE, ONE], {"kind": "wasserstein"}, "for pairs; triples take kl or expected_likelihood"),
        ([ONE, ONE], {"kind": "cosine"}, "kind is 'cosine'"),
        ([ONE, np.zeros(2)], {}, "item must be a gausscore.Gaussian"),
        ([single([[0], [1e30]], 1), single([0], 1)], {}, r"score\[1\] of query, item overflows float32"),
        ([single([0], [1]), single([0], [2e38])], {}, r"item.variance\[0\] is 2e\+38; .* need float64"),
        (draw([(2000, 1, 1), (1, 2000, 1), (1, 1, 2000)], 1), {}, "32,000,000,000 bytes, .*--max-result-bytes"),
    ],
)
def test_bad_input_is_refused_with_its_place(client, operands, options, message):
    with pytest.raises(InvalidArgument, match=message):
        score(client, operands, **options)


@pytest.mark.parametrize(
    ("weights", "frozen", "message"),
    [
        ([1.0, 2.0], [], r"weights has shape \(2,\); it must be the scores' \(1,\)"),
        ([np.nan], [], r"weights\[0\] is nan"),
        ([1.0], ["item.std"], "frozen may name only query.mean, query.spread, item.mean, item.spread"),
    ],
)
def test_a_bad_backward_pass_is_refused(client, weights, frozen, message):
    with pytest.raises(InvalidArgument, match=message):
        client.pair_similarity_gradients(ONE, ONE, weights, frozen=frozen)


def test_a_spherical_table_of_many_blocks_keeps_its_rows_in_order(client):
    query, items = draw([(3, 1), (3, 6000)], 100)
    operands = [query, Gaussian(items.mean, items.spread[..., :1])]
    np.testing.assert_allclose(client.pair_similarity(*operands), scores_of(operands, "kl"), rtol=1e-5)
