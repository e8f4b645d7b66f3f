"""The CPU's matrix product, against NumPy's in float64."""

import numpy as np
import pytest

from gausscore_server.kernels.cpu.matmul import multiply


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 1), (7, 300, 33), (300, 140, 5), (533, 265, 130)])
def test_a_product_of_any_shape_and_layout_matches_numpy(rows, depth, columns, orders):
    random = np.random.default_rng(0)
    left, right = (
        np.asarray(random.standard_normal((height, width + 3), np.float32), order=order)[:, 3:]
        for height, width, order in zip((rows, depth), (depth, columns), orders, strict=True)
    )
    out, expected = np.ones((rows, columns + 1), np.float32), left.astype(np.float64) @ right
    multiply(left, right, out[:, :-1])
    multiply(left, right, out[:, :-1], adds=True)
    np.testing.assert_allclose(out, np.column_stack([2 * expected, np.ones(rows)]), atol=2e-4)


def test_equal_rows_and_columns_give_the_same_bits_wherever_they_lie():
    row, column = np.random.default_rng(0).standard_normal((2, 301), np.float32)
    out = np.empty((271, 75), np.float32)
    multiply(np.tile(row, (271, 1)), np.tile(column, (75, 1)).T, out)
    assert len(np.unique(out)) == 1
