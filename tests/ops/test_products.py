"""Scores by matrix products keep the accuracy that the docs promise of a scan."""

import numpy as np
import pytest

from gausscore import Gaussian
from gausscore_server.kernels.scan import FULL_PACE
from gausscore_server.ops.operands import Comparison, Operand
from gausscore_server.ops.products import Products
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import complete
from tests.torch_oracle import scores_of


@pytest.mark.parametrize("kind", ["kl", "reverse_kl"])
@pytest.mark.parametrize("dimension", [1, 64, 1000])
@pytest.mark.parametrize("distance", [0.1, 1, 2, 2.3, 5, 1000])
def test_close_pairs_keep_their_accuracy_at_any_distance_from_the_centre(kind, dimension, distance):
    random = np.random.default_rng(0)
    mean = (100 + distance * np.resize([1, -1], (40, 1)) + random.normal(0, 0.01, (40, dimension))).astype(np.float32)
    variance = random.uniform(0.95, 1.05, mean.shape).astype(np.float32)
    sides = {"query": (mean[:, None], variance[:, None]), "item": (mean[None], variance[None])}
    operands = [Operand.checked(name, *parts, "variance", mean.dtype) for name, parts in sides.items()]
    products = complete(Products.of(Comparison.of(Scoring(kind), operands), mean.dtype, FULL_PACE, scored=True))
    if distance > 2 and not products.has_scores:
        return  # a scan gives them
    found = complete(products.scores(slice(0, 40)))
    expected = scores_of([Gaussian(*parts) for parts in sides.values()], kind)
    magnitudes = dimension - expected  # ½ Σ [(vq + x²)/vc + 1], with logarithms near zero
    assert (np.abs(found - expected) <= 1e-5 * magnitudes).all()
