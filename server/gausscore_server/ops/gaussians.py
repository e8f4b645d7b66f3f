"""Gaussians as arrays, and the checks that every mean and variance must pass when the server receives it."""

from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gausscore.errors import InvalidArgument

Array: TypeAlias = NDArray[Any]
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Gaussians(NamedTuple):
    """Means and variances of one shape, (..., d)."""

    mean: Any
    variance: Any


def refuse(values: Array, bad: Array, field: str, rule: str, first_row: int = 0) -> None:
    """Raise for the first bad value, if there is one. `first_row` is where `values` start in the caller's array."""
    if bad.any():
        at = np.unravel_index(bad.argmax(), bad.shape)
        index = tuple(int(i) + (first_row if axis == 0 else 0) for axis, i in enumerate(at))
        raise InvalidArgument(f"{locate(field, index)} is {values[at]!s}; {rule}", field, index)


def locate(field: str, index: tuple[int, ...]) -> str:
    return f"{field}[{', '.join(map(str, index))}]" if index else field


def check_numbers(values: Array, field: str) -> None:
    if values.dtype == object:
        raise InvalidArgument(f"{field} must hold numbers, not text", field)


def to_mean(values: Array, dtype: DTypeLike, field: str, first_row: int = 0) -> Array:
    """Checked means in `dtype`."""
    check_numbers(values, field)
    with np.errstate(all="ignore"):
        mean = values.astype(dtype, copy=False)
    if not (mean.min(initial=0) > -np.inf and mean.max(initial=0) < np.inf):
        refuse(values, ~np.isfinite(mean), field, f"means must be finite in {mean.dtype}", first_row)
    return mean


def to_variance(values: Array, name: str, dtype: DTypeLike, field: str, first_row: int = 0) -> Array:
    """Checked variances in `dtype`, from a spread whose `name` is "variance", "log_variance" or "std"."""
    check_numbers(values, field)
    with np.errstate(all="ignore"):
        spread = values.astype(dtype, copy=False)
        is_negative = name != "log_variance" and spread.min(initial=0) < 0
        convert: Any = {"log_variance": np.exp, "std": np.square}.get(name)
        variance = np.asarray(convert(spread, out=None if spread is values else spread)) if convert else spread
    if not variance.max(initial=0) < np.inf:
        refuse(values, ~np.isfinite(variance), field, f"variances must be finite in {variance.dtype}", first_row)
    if is_negative:
        noun = "variances" if name == "variance" else "standard deviations"
        refuse(values, values < 0, field, f"{noun} must not be negative", first_row)
    return variance


def spread_shape(mean: tuple[int, ...], spread: tuple[int, ...], field: str) -> tuple[int, ...]:
    """The shape in which a spread broadcasts against its means. With one value for each row, it gains a last axis."""
    if not mean or not mean[-1]:
        raise InvalidArgument(f"the means of {field} have shape {mean}; they need a last axis, d, of 1 or more", field)
    is_per_row = bool(spread) and spread == mean[:-1]
    fits = len(spread) <= len(mean) and all(s in (1, m) for s, m in zip(spread[::-1], mean[::-1], strict=False))
    if is_per_row and fits and max(spread) > 1:
        raise InvalidArgument(
            f"{field} has shape {spread}, which fits both the rows and the dimensions of means of shape {mean};"
            f" use {(*spread, 1)} for one value a row, or {(1, *spread)} for one a dimension",
            field,
        )
    if not (is_per_row or fits):
        raise InvalidArgument(f"{field} has shape {spread}, which does not broadcast to the means' {mean}", field)
    return (*spread, 1) if is_per_row else spread


def check_gaussians(mean: Array, spread: Array, name: str, dtype: DTypeLike, field: str) -> Gaussians:
    """A caller's Gaussians, checked, in `dtype`. The variances may be a broadcast view."""
    shape = spread_shape(mean.shape, spread.shape, f"{field}.{name}")
    mean = to_mean(mean, dtype, f"{field}.mean")
    variance = to_variance(spread, name, dtype, f"{field}.{name}").reshape(shape)
    return Gaussians(mean, variance if shape == mean.shape else np.broadcast_to(variance, mean.shape))


def sum_to(values: Any, shape: tuple[int, ...]) -> Any:
    """Sum an array of NumPy or torch over the axes along which `shape` was broadcast."""
    axes = tuple(axis for axis, length in enumerate(shape) if length < values.shape[axis])
    return values.sum(axes, keepdims=True) if axes else values


def broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that named shapes broadcast to."""
    if len(distinct := set(shapes.values())) == 1:
        return distinct.pop()
    try:
        return np.broadcast_shapes(*distinct)
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise InvalidArgument(f"these shapes do not broadcast together: {listed}") from None
