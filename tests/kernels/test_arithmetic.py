import numpy as np
import pytest
import torch

from gausscore_server.kernels import arithmetic
from gausscore_server.ops.similarities import SIMILARITIES

PLAIN = arithmetic.bind(lambda function: function, {"fma": lambda a, b, c: a * b + c, "sqrt": np.sqrt})


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_derivatives_are_those_of_autograd_in_float64(similarity):
    random = np.random.default_rng(0)
    values = [random.normal(size=200), *np.exp(3 * random.normal(size=(2, 200)))]
    x, query, item = leaves = [torch.tensor(each, requires_grad=True) for each in values]
    expected = torch.autograd.grad(SIMILARITIES[similarity].divergence(torch, x * x, query, item).sum(), leaves)

    by_x, *by_variances = PLAIN.derivatives(arithmetic.KINDS.index(similarity), *values)

    np.testing.assert_allclose([2 * by_x, *by_variances], torch.stack(expected).numpy(), rtol=1e-9)
