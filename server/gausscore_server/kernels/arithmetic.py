# mypy: disable-error-code="name-defined"
# ruff: noqa: F821
"""The arithmetic of every similarity, written once; Numba and Triton both compile it.

With x the difference of the means, b the table's variance, and a and w numbers of the query,
each similarity is an affine function of one of three sums over the dimensions:

    WEIGHTED   Σ w·(x² + b) − ln(a + b)
    FRACTION   Σ (x² + w)/(a + b) + ln(a + b)
    DISTANCE   Σ x² + (a − √b)²

A logarithm and a division for each term would take most of the time. So `product` gathers Π(a + b),
FRACTION keeps its sum as the one fraction `total / product`, and a span of dimensions costs one of each.

`normalise` moves the product's binary exponent into an integer before it can leave float32's range.
Scaling by a power of two is exact, so how often that happens changes the speed and not the result.

Error: a step rounds `total` and `product` at most three times, so a span is within 3·SPAN·2⁻²⁴ of the
sum of its terms' magnitudes at worst, and about a tenth of that in practice. Every fused multiply-add
is spelled out, and the compilers may neither add one nor reorder: a pair's score has the same bits
in any lane of any kernel.

`derivatives` differentiates one term of each similarity, for every kernel that takes gradients.

A back end supplies the PRIMITIVES through `bind`.
"""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

WEIGHTED, FRACTION, DISTANCE = 0, 1, 2
KINDS = ("kl", "reverse_kl", "expected_likelihood", "wasserstein")
KL, REVERSE_KL, LIKELIHOOD, WASSERSTEIN = range(len(KINDS))
PRIMITIVES = ("fma", "sqrt", "as_bits", "from_bits", "to_float")
SPAN = 64
"""Dimensions from one `finish` to the next. A score adds its spans in order, starting from zero."""

Lanes = Any
"""A back end's vector of float32 or int32 values, one for each (query, row) pair."""


def spread(form: int, variance: Lanes) -> Lanes:
    """What `step` takes as b. It depends on the row alone, so kernels compute it once for all queries."""
    if form == DISTANCE:
        variance = sqrt(variance)
    return variance


def step(form: int, total: Lanes, product: Lanes, x: Lanes, a: Lanes, b: Lanes, w: Lanes, unit: Lanes) -> Any:
    """Add one dimension. `total` starts at 0 and `product` at 1; `unit` is 1 except in `careful_step`."""
    if form == WEIGHTED:
        total = fma(w, fma(x, x, b), total)
        product = product * ((a + b) * unit)
    elif form == FRACTION:
        variance = (a + b) * unit
        total = fma(total, variance, fma(x, x, w) * unit * product)
        product = product * variance
    else:
        assert form == DISTANCE, "unknown form"
        gap = a - b
        total = fma(gap, gap, fma(x, x, total))
    return total, product


def split(value: Lanes) -> Any:
    """The integer e, and 2⁻ᵉ, that bring `value` into [√½, √2)."""
    exponent = (as_bits(value) - 0x3F3504F3) >> 23
    return exponent, from_bits((127 - exponent) << 23)


def normalise(form: int, total: Lanes, product: Lanes, exponent: Lanes) -> Any:
    """Bring `product` back near 1. Due after each group of steps, the last one included."""
    if form != DISTANCE:
        shift, unit = split(product)
        product = product * unit
        exponent = exponent + shift
        if form == FRACTION:
            total = total * unit
    return total, product, exponent


def careful_step(
    form: int, total: Lanes, product: Lanes, exponent: Lanes, x: Lanes, a: Lanes, b: Lanes, w: Lanes
) -> Any:
    """`step` and `normalise` for a variance so extreme that it must be scaled before it is multiplied in."""
    shift, unit = split(a + b)
    total, product = step(form, total, product, x, a, b, w, unit)
    return normalise(form, total, product, exponent + shift)


def divide(dividend: Lanes, divisor: Lanes) -> Lanes:
    """The quotient by a divisor in [½, 4), for which a back end may have a shorter way, good to two ulps."""
    return dividend / divisor


def logarithm(mantissa: Lanes, exponent: Lanes) -> Lanes:
    """ln(mantissa · 2^exponent) for a mantissa in [√½, √2), by the series of 2·artanh, to 1e-7."""
    z = divide(mantissa - 1.0, mantissa + 1.0)
    y = z * z
    series = fma(fma(fma(y, 2 / 7, 2 / 5), y, 2 / 3), y, 2.0)
    return fma(to_float(exponent), 0.6931471805599453, z * series)


def finish(form: int, total: Lanes, product: Lanes, exponent: Lanes) -> Lanes:
    """The sum over a span, from its normalised state."""
    if form == WEIGHTED:
        total = total - logarithm(product, exponent)
    elif form == FRACTION:
        total = divide(total, product) + logarithm(product, exponent)
    else:
        assert form == DISTANCE, "unknown form"
    return total


def score(divergence: Lanes, factor: Lanes, offset: Lanes) -> Lanes:
    """The score, from the sum of all spans. Adding zero turns −0 into 0, so that equal scores have equal bits."""
    return fma(divergence, factor, offset) + 0.0


def reciprocal(value: Lanes) -> Lanes:
    """1 / value. A kernel whose values stay far from the ends of float32's range may bind a faster one."""
    return 1.0 / value


def derivatives(kind: int, x: Lanes, query: Lanes, item: Lanes) -> Any:
    """The derivatives of one term of a similarity's divergence: half that by x, and those by the two variances.

    For a pair, x = μq − μc. For a triple, x = μh − μt − μr, `query` is vh + vt, and `item` is vr.
    """
    if kind == KL:  # (query + x²)/item + ln item − ln query
        precision = reciprocal(item)
        by_x = x * precision
        by_query = precision - reciprocal(query)
        by_item = fma(fma(x, x, query), 0.0 - precision, 1.0) * precision
    elif kind == REVERSE_KL:  # the same, with the variances exchanged
        precision = reciprocal(query)
        by_x = x * precision
        by_query = fma(fma(x, x, item), 0.0 - precision, 1.0) * precision
        by_item = precision - reciprocal(item)
    elif kind == LIKELIHOOD:  # x²/(query + item) + ln(query + item)
        precision = reciprocal(query + item)
        by_x = x * precision
        by_query = precision - by_x * by_x
        by_item = by_query
    else:  # x² + (√query − √item)²
        assert kind == WASSERSTEIN, "unknown similarity"
        ratio = sqrt(item) / sqrt(query)
        by_x = x
        by_query = 1.0 - ratio
        by_item = 1.0 - reciprocal(ratio)
    return by_x, by_query, by_item


_FUNCTIONS = (spread, step, split, normalise, careful_step, divide, logarithm, finish, score, reciprocal, derivatives)


def bind(jit: Callable[[Any], Any], names: Mapping[str, Any], more: Sequence[Any] = ()) -> SimpleNamespace:
    """The functions above and `more`, compiled by `jit`, with a back end's `names` as globals or in their place."""
    functions = (*_FUNCTIONS, *more)
    scope = {name: value for function in functions for name, value in function.__globals__.items()} | dict(names)
    for function in functions:
        scope[function.__name__] = names.get(function.__name__) or jit(FunctionType(function.__code__, scope))
    return SimpleNamespace(**{function.__name__: scope[function.__name__] for function in functions})
