# mypy: disable-error-code="name-defined"
# ruff: noqa: F821
"""Adam's arithmetic, written once; Numba and Triton both compile it through `arithmetic.bind`."""

from typing import Any

from gausscore_server.kernels.arithmetic import Lanes


def adam(gradient: Lanes, first: Lanes, second: Lanes, blend: Any, correction: Any, epsilon: Lanes) -> Any:
    """The two new moments, and the direction that a step subtracts.

    `blend` is the pair of 1 − β, and `correction` the pair of 1 / (1 − βᵗ) for the row's t-th step.
    """
    first = fma(gradient - first, blend[0], first)
    second = fma(gradient * gradient - second, blend[1], second)
    return first, second, first * correction[0] / (sqrt(second * correction[1]) + epsilon)
