"""BPR and InfoNCE through a real server, against torch's own functions in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gausscore import InvalidArgument
from tests.torch_oracle import row_losses

KINDS, DTYPES = ["bpr", "infonce"], [np.float32, np.float64]


def expected(scores, kind, temperature=1.0):
    """Each row's loss, and its gradient."""
    leaf = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    values = row_losses(leaf, kind, temperature)
    values.sum().backward()
    return values.detach().numpy(), leaf.grad.numpy()


def test_a_worked_example_gives_each_loss(client):
    scores = [[math.log(3), 0, 0], [0, 0, 0]]
    assert client.loss(scores, kind="bpr").value == pytest.approx(-math.log(3 / 4 * 1 / 2) / 2, rel=1e-14)
    assert client.loss(scores, kind="infonce").value == pytest.approx(-math.log(3 / 5 * 1 / 3) / 2, rel=1e-14)
    assert client.loss(scores, kind="infonce", temperature=0.5).value == pytest.approx(-math.log(9 / 11 / 3) / 2)
    assert client.loss(scores).gradient is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@given(st.integers(1, 9), st.integers(2, 200), st.sampled_from([0.01, 1, 30]), st.sampled_from([0.05, 1, 7]))
def test_losses_and_gradients_match_torch_with_padding_and_labels(client, kind, dtype, rows, columns, scale, tau):
    random, tolerance = np.random.default_rng(columns), 100 * float(np.finfo(dtype).eps)
    scores = (random.normal(size=(rows, columns)) * scale).astype(dtype)
    scores[:, 1:][random.random((rows, columns - 1)) < 0.2] = -np.inf
    values, gradient = expected(scores, kind, tau)
    mean = client.loss(scores, kind=kind, temperature=tau, gradient=True)
    assert mean.value == pytest.approx(values.mean(), rel=tolerance, abs=1e-14)
    assert mean.gradient.dtype == dtype
    np.testing.assert_allclose(mean.gradient, gradient / rows, rtol=tolerance, atol=1e-13)
    assert not mean.gradient[np.isinf(scores)].any()

    order = random.permuted(np.tile(np.arange(columns), (rows, 1)), axis=1)
    shuffled = np.take_along_axis(scores, order, 1)
    each = client.loss(shuffled, order == 0, kind=kind, temperature=tau, per_row=True, gradient=True)
    np.testing.assert_allclose(each.value, values, rtol=tolerance, atol=1e-14)
    np.testing.assert_allclose(each.gradient, np.take_along_axis(gradient, order, 1), rtol=tolerance, atol=1e-13)
    indexed = client.loss(shuffled, order.argmin(1), kind=kind, temperature=tau, per_row=True, gradient=True)
    assert np.array_equal(indexed.value, each.value) and np.array_equal(indexed.gradient, each.gradient)


@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_scores_give_finite_losses_and_gradients(device_client, dtype):
    bpr = device_client.loss(np.array([[-200, 0]], dtype), kind="bpr", gradient=True)
    assert (bpr.value, bpr.gradient.tolist()) == (200, [[-1, 1]])
    scores = np.array([[1e4, -1e4], [-1e4, 1e4]], dtype)
    infonce = device_client.loss(scores, kind="infonce", temperature=0.01, per_row=True, gradient=True)
    assert (infonce.value.tolist(), infonce.gradient.tolist()) == ([0, 2e6], [[0, 0], [-100, 100]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_loss_keeps_its_digits(client, kind):
    assert client.loss(np.array([[50, 0]], np.float32), kind=kind).value == pytest.approx(
        math.exp(-50), rel=1e-6, abs=0
    )


def test_bpr_divides_by_every_column_even_padding(client):
    assert client.loss([[0, 0, -np.inf]], kind="bpr").value == pytest.approx(math.log(2) / 2)
    assert [client.loss([[0, -np.inf]], kind=kind).value for kind in KINDS] == [0, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_matrix_of_many_slices_has_the_rows_that_it_would_have_alone(client, kind):
    scores = np.random.default_rng(0).normal(size=(3000, 701)).astype(np.float16)
    found = client.loss(scores, kind=kind, per_row=True, gradient=True)
    np.testing.assert_allclose(found.gradient, expected(scores, kind)[1], rtol=1e-5)
    assert client.loss(scores[-1:], kind=kind, per_row=True).value == found.value[-1:]
    scores[2999, 700] = np.nan
    with pytest.raises(InvalidArgument, match=r"scores\[2999, 700\] is nan"):
        client.loss(scores, kind=kind)


@pytest.mark.parametrize(
    ("scores", "labels", "options", "message"),
    [
        ([[1.0]], None, {}, "needs a positive and at least one negative"),
        ([[1, 2], [1, 2]], [[1, 0], [0, 0]], {}, r"labels\[1\] marks 0 positives"),
        ([[1, 2]], [[1, 1]], {}, r"labels\[0\] marks 2 positives"),
        ([[1, 2]], None, {"temperature": 0}, "temperature is 0.0; it must be positive"),
        ([[1, 2]], None, {"temperature": np.nan}, "temperature is nan"),
        ([[1, 2]], None, {"temperature": "hot"}, "it must be a number"),
        ([[1, 2]], None, {"kind": "hinge"}, "one of bpr, infonce"),
        (np.array([[-3e38, 3e38]], np.float32), None, {}, r"loss of scores\[0\] overflows float32"),
    ],
)
def test_bad_input_is_refused_with_its_place(client, scores, labels, options, message):
    with pytest.raises(InvalidArgument, match=message):
        client.loss(scores, labels, **options)
