"""Student's t distribution, for a client that has no SciPy."""

import itertools
import math


def two_sided_tail(t: float, degrees: int) -> float:
    """P(|T| ≥ |t|), which is the regularised incomplete beta function I_x(ν/2, 1/2) at x = ν / (ν + t²)."""
    a, b, ratio = degrees / 2, 0.5, t * t / degrees
    if not 0 < ratio < math.inf:
        return float(ratio == 0)
    x, rest = 1 / (1 + ratio), ratio / (1 + ratio)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    front = math.exp(b * math.log(rest) - a * math.log1p(ratio) - log_beta)
    if x < (a + 1) / (a + b + 2):  # where the fraction converges quickly; elsewhere, I_x(a, b) = 1 − I_{1−x}(b, a)
        return front / (a * _beta_fraction(a, b, x))
    return 1 - front / (b * _beta_fraction(b, a, rest))


def critical_value(confidence: float, degrees: int) -> float:
    """The t for which P(|T| ≤ t) is `confidence`, by bisection."""
    low, high = 0.0, 1.0
    while two_sided_tail(high, degrees) > 1 - confidence:
        low, high = high, 2 * high
    for _ in range(52):
        middle = (low + high) / 2
        low, high = (middle, high) if two_sided_tail(middle, degrees) > 1 - confidence else (low, middle)
    return high


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction 1 + d₁ / (1 + d₂ / (1 + …)) of the incomplete beta function, by Lentz's method."""
    value, numerators, denominators = 1.0, 1.0, math.inf
    for j in itertools.count(1):
        m = j // 2
        term = x * (-(a + m) * (a + b + m) if j % 2 else m * (b - m)) / ((a + j - 1) * (a + j))
        numerators, denominators = 1 + term / numerators, 1 + term / denominators
        value *= numerators / denominators
        if j % 2 and abs(numerators / denominators - 1) < 1e-14:
            break
    return value
