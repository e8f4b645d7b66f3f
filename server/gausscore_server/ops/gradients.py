"""The gradients of weighted sums of scores, gathered block by block into the shapes and forms that were sent."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.ops.gaussians import Array, Gaussians, locate
from gausscore_server.ops.operands import Comparison, Operand, Shape, between, cut, first_not_finite
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import Steps

Key: TypeAlias = tuple[str, str]
"""A field, and "mean" or "spread"."""
Gradients: TypeAlias = dict[Key, Array]
Weighted: TypeAlias = Sequence[tuple[Comparison, Array]]
"""Comparisons, which may share operands, each with a weight for every score."""
PARTS = ("mean", "spread")


class Differentiator(NamedTuple):
    """A way to take one block's gradients with respect to its means and variances."""

    differentiate: Callable[[Scoring, Sequence[Gaussians], Array], Sequence[Gaussians]]
    cells_a_slice: Callable[[int, float], int]
    """How many scores make a block, from d and from the number of operands' rows for each score."""


class Overflow(InvalidArgument):
    """A gradient is not finite."""


def wanted(comparisons: Sequence[Comparison], frozen: Collection[str]) -> dict[Key, Shape]:
    """The shapes of the gradients that are not frozen."""
    shapes = {
        f"{operand.field}.{part}": ((operand.field, part), shape)
        for comparison in comparisons
        for operand in comparison.operands
        for part, shape in zip(PARTS, operand.sent_shapes, strict=True)
    }
    if not (left_out := set(frozen)) <= shapes.keys():
        raise InvalidArgument(f"frozen may name only {', '.join(shapes)}", "frozen")
    return dict(entry for name, entry in shapes.items() if name not in left_out)


def accumulate(
    way: Differentiator, dtype: np.dtype[Any], shapes: dict[Key, Shape], weighted: Weighted
) -> Steps[Gradients]:
    """The gradients of these `shapes`, in the operands' type. Each block's are computed in `dtype`."""
    totals = {key: np.zeros(shape, weighted[0][0].dtype) for key, shape in shapes.items()}
    for comparison, weights in weighted:
        yield from comparison.check_defined()
        rows = sum(math.prod(operand.rows) for operand in comparison.operands)
        cells = way.cells_a_slice(comparison.dimension, rows / weights.size)
        for block, inputs in comparison.blocks(cells) if totals else ():
            yield from between(block)
            with np.errstate(all="ignore"):
                inputs = [_convert(*each, dtype) for each in zip(comparison.operands, inputs, strict=True)]
                found = way.differentiate(comparison.scoring, inputs, weights[block].astype(dtype))
                for operand, given, (mean, variance) in zip(comparison.operands, inputs, found, strict=True):
                    if (total := totals.get((operand.field, "mean"))) is not None:
                        _add(cut(total.reshape(operand.gaussians.mean.shape), block), mean)
                    if (total := totals.get((operand.field, "spread"))) is not None:
                        _add(cut(operand.spread_view(total), block), _chain(operand.form, given.variance, variance))
    for (field, part), total in totals.items():
        if (index := (yield from first_not_finite(np.atleast_1d(total)))) is not None:
            index = index[: total.ndim]
            raise Overflow(
                f"the gradient of {locate(f'{field}.{part}', index)} is not finite in {total.dtype};"
                " send the spread as std or log_variance, rescale the values, or freeze that tensor",
                field,
                index,
            )
    return totals


def _convert(operand: Operand, given: Gaussians, dtype: np.dtype[Any]) -> Gaussians:
    mean, variance = (part.astype(dtype, copy=False) for part in given)
    if operand.has_zero and operand.form != "variance" and dtype == np.float64:
        # At zero the slope of √v is infinite and that of v = std² is nil. Their product has a limit.
        variance = np.where(variance == 0, 1e-300, variance)
    return Gaussians(mean, variance)


def _chain(form: str, variance: Array, gradient: Array) -> Array:
    """From a gradient with respect to the variances to one with respect to the spread."""
    if form != "variance":
        gradient *= variance if form == "log_variance" else 2 * np.sqrt(variance)
    return gradient


def _add(total: Array, gradient: Array) -> None:
    stretched = tuple(axis for axis, length in enumerate(total.shape) if length < gradient.shape[axis])
    total += gradient.sum(stretched, keepdims=True) if stretched else gradient
