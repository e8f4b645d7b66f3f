# mypy: disable-error-code="name-defined"
# ruff: noqa: F821
"""How one or two Gaussians become a query for the sums of `arithmetic`, written once for Numba and Triton.

A query's mean is first + sign · second, and its variance is the sum of theirs. The rule of its similarity then
gives the a and w of each dimension, and the terms that no row of the table changes, which go into the offset.

Both back ends give a query the same bits, so it does not matter where one is prepared. To that end they fuse no
multiply-add, and they round divisions and roots correctly. Lane i of WIDTH takes the dimensions i, i + WIDTH and
so on, and the lanes are added up by halving.

A back end supplies the PRIMITIVES of `arithmetic`, and `zeros_like`, `select`, `minimum` and `maximum`, to `bind`.
"""

from collections.abc import Callable, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, KL, LIKELIHOOD, REVERSE_KL, WEIGHTED, Lanes
from gausscore_server.kernels.ranges import LARGEST

TRIPLE_KL = len(arithmetic.KINDS)
"""The rule for an entity and a relation under KL. The other rules are the kinds of `arithmetic`."""
FORMS = (FRACTION, WEIGHTED, FRACTION, DISTANCE, WEIGHTED)
"""The sum that each rule prepares for."""
WIDTH = 32


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Not fused, because some CPUs cannot fuse."""
    return a * b + c


def natural_log(value: Lanes) -> Lanes:
    """ln of a positive value. It goes through the root, which is a normal number even if the value is not."""
    root = sqrt(value)
    exponent, unit = split(root)
    return logarithm(root * unit, exponent) * 2.0


def coefficients(rule: int, sign: Lanes, first: Any, second: Any) -> Any:
    """A dimension's mean, a, w and own term, from two (mean, variance) pairs. A sign of 0 ignores the second."""
    mean, variance = first[0] + sign * second[0], first[1] + sign * sign * second[1]
    zero = zeros_like(mean)
    a, w, own = zero, zero, zero
    if rule == KL:
        w = variance
        own = divide(zero, variance) - natural_log(variance)  # NaN for a variance of zero
    elif rule == REVERSE_KL:
        w = divide(zero + 1.0, variance)
        own = natural_log(variance)
    elif rule == TRIPLE_KL:
        a = first[1]
        w = divide(zero + 1.0, second[1])
        own = a * w + natural_log(second[1])
    elif rule == LIKELIHOOD:
        a = variance
    else:
        a = sqrt(variance)
    return mean, a, w, own


def accumulate(form: int, totals: Any, inside: Lanes, query: Any, means: Any, variances: Any) -> Any:
    """Add a dimension's `coefficients`, given the table's lowest and highest mean and variance there.

    The totals start at (0, 0, 1, 1). They are the own terms, a bound on the other terms but for their logarithms,
    and the lowest and the highest a + b.
    """
    mean, a, w, own = query
    x = maximum(mean - means[0], means[1] - mean)
    low, high = a + variances[0], a + variances[1]
    if form == WEIGHTED:
        term = w * (x * x + variances[1])
    elif form == FRACTION:
        term = divide(x * x + w, low)
    else:
        term, low, high = x * x + a * a + variances[1], totals[2], totals[3]  # it multiplies nothing together
    return (
        select(inside, totals[0] + own, totals[0]),
        select(inside, totals[1] + term, totals[1]),
        select(inside, minimum(totals[2], low), totals[2]),
        select(inside, maximum(totals[3], high), totals[3]),
    )


def fourth_power(value: Lanes) -> Lanes:
    return (value * value) * (value * value)


def group_size(form: int, terms: Lanes, lowest: Lanes, highest: Lanes) -> Lanes:
    """How many steps keep the product within 2^±124, from a query's totals: 16, 4 or 1.

    FRACTION's total is the product times a sum of terms. So it needs a margin above, and 34 bits below for its digits.
    """
    low, high = fourth_power(lowest * 0.999), fourth_power(highest * 1.001)
    floor, margin = 2.0**-124, 1.0 + terms * 0.0
    if form == FRACTION:
        floor, margin = 2.0**-90, 1.0 + terms
    four = (low >= floor) & (high * margin <= 2.0**124)
    sixteen = (fourth_power(low) >= floor) & (fourth_power(high) * margin <= 2.0**124)
    return 1 + 3 * four + 12 * sixteen


def is_bounded(totals: Any, dimension: int, factor: float) -> bool:
    """Whether a query's totals prove that its score with every row is finite. A logarithm is always below 100."""
    own, terms, lowest, highest = totals
    bound = (abs(own) + terms + 100 * dimension) * max(1.0, abs(factor))
    return bool(lowest > 0 and highest < LARGEST and bound < LARGEST)


def bind(jit: Callable[[Any], Any], names: Mapping[str, Any]) -> SimpleNamespace:
    """As `arithmetic.bind`, for the functions above."""
    unfused = jit(FunctionType(fma.__code__, {"__name__": __name__, **names}))
    functions = (natural_log, coefficients, accumulate, fourth_power, group_size, is_bounded)
    return arithmetic.bind(jit, {**names, "fma": unfused}, functions)
