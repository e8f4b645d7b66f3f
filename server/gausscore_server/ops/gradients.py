"""The gradients of weighted sums of scores, added up block by block in the shapes and forms that were sent."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.arithmetic import KINDS
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops import products
from gausscore_server.ops.gaussians import Array, Gaussians, locate, sum_to
from gausscore_server.ops.operands import Block, Comparison, Operand, Shape, cut, first_not_finite
from gausscore_server.ops.steps import Steps, pause

Part: TypeAlias = tuple[str, str]
"""A field, and "mean" or "spread"."""
Gradients: TypeAlias = dict[Part, Array]
PARTS = ("mean", "spread")


class Differentiator(Protocol):
    """A way to take one block's gradients term by term: `Plain`, or the module `kernels.cpu.gradients`."""

    def differentiate(self, kind: int, operands: Sequence[Gaussians], weights: Array) -> list[Sequence[Array]]:
        """The gradients of the weighted sum of the divergences, by each operand's means and variances."""

    def cells_a_slice(self, dimension: int, rows_a_cell: float, /) -> int:
        """How many scores make a block, from d and from the number of operands' rows for each score."""


class Overflow(InvalidArgument):
    """A gradient is not finite."""


def wanted(comparisons: Sequence[Comparison], frozen: Collection[str]) -> dict[Part, Shape]:
    """The shapes of the gradients that are not frozen."""
    shapes = {
        f"{operand.field}.{part}": ((operand.field, part), shape)
        for comparison in comparisons
        for operand in comparison.operands
        for part, shape in zip(PARTS, operand.sent_shapes, strict=True)
    }
    if len(frozen) > 100 * len(shapes) or not set(frozen) <= shapes.keys():  # reading a huge list would hold the GIL
        raise InvalidArgument(f"frozen may name only {', '.join(shapes)}", "frozen")
    return dict(entry for name, entry in shapes.items() if name not in frozen)


class GradientSums:
    """Gradients of some `shapes`, of type `result`, to which comparisons add. Each block is computed in `dtype`."""

    def __init__(
        self, way: Differentiator, dtype: np.dtype[Any], shapes: dict[Part, Shape], result: np.dtype[Any], pace: Pace
    ) -> None:
        self._way, self._dtype, self._pace = way, dtype, pace
        self._totals = {part: np.zeros(shape, result) for part, shape in shapes.items()}

    def add(self, comparison: Comparison, weights: Array, rows: Block = ()) -> Steps[None]:
        """Add the gradients of the weighted scores of a comparison, or of some of its rows."""
        targets = {}
        for operand in comparison.operands:
            if (total := self._totals.get((operand.field, "mean"))) is not None:
                targets[operand.field, "mean"] = total.reshape(operand.gaussians.mean.shape)
            if (total := self._totals.get((operand.field, "spread"))) is not None:
                targets[operand.field, "spread"] = operand.spread_view(total)
        if not targets:
            return
        comparison, targets = comparison.take(rows), _cut(targets, rows)
        if not products.applies(KINDS.index(comparison.scoring.similarity), comparison):
            return (yield from self._add_by_terms(comparison, weights, targets))
        side = products.tile_side(comparison.dimension)
        for block in comparison.blocks(side * side, side):
            yield from pause(*block)
            tile = comparison.take(block), weights[block], _cut(targets, block)
            if not self._add_block(partial(products.differentiate, pace=self._pace), *tile):
                yield from self._add_by_terms(*tile)

    def finish(self) -> Steps[Gradients]:
        for (field, part), total in self._totals.items():
            if (index := (yield from first_not_finite(np.atleast_1d(total)))) is not None:
                index = index[: total.ndim]
                raise Overflow(
                    f"the gradient of {locate(f'{field}.{part}', index)} is not finite in {total.dtype};"
                    " send the spread as std or log_variance, rescale the values, or freeze that tensor",
                    field,
                    index,
                )
        return self._totals

    def _add_by_terms(self, comparison: Comparison, weights: Array, targets: Gradients) -> Steps[None]:
        rows = sum(math.prod(operand.rows) for operand in comparison.operands)
        for block in comparison.blocks(self._way.cells_a_slice(comparison.dimension, rows / weights.size)):
            yield from pause(*block)
            self._add_block(self._way.differentiate, comparison.take(block), weights[block], _cut(targets, block))

    @np.errstate(all="ignore")
    def _add_block(self, differentiate: Any, comparison: Comparison, weights: Array, targets: Gradients) -> bool:
        """Add a block's gradients to `targets`, unless `differentiate` declines it."""
        scoring, inputs = comparison.scoring, [_convert(operand, self._dtype) for operand in comparison.operands]
        found = differentiate(KINDS.index(scoring.similarity), inputs, weights.astype(self._dtype, copy=False))
        if found is None:
            return False
        factor = scoring.scale * scoring.formula.factor
        for operand, given, (mean, variance) in zip(comparison.operands, inputs, found, strict=True):
            if (target := targets.get((operand.field, "mean"))) is not None:
                target += factor * mean
            if (target := targets.get((operand.field, "spread"))) is not None:
                target += factor * sum_to(_by_spread(operand.form, given.variance, variance), target.shape)
        return True


def _cut(targets: Gradients, block: Block) -> Gradients:
    return {part: cut(target, block) for part, target in targets.items()}


def _convert(operand: Operand, dtype: np.dtype[Any]) -> Gaussians:
    mean, variance = (part.astype(dtype, copy=False) for part in operand.gaussians)
    if operand.has_zero and operand.form != "variance" and dtype == np.float64:
        # At zero the derivative of √v is infinite and that of v = std² is zero, but their product has a limit.
        variance = np.where(variance == 0, 1e-300, variance)
    return Gaussians(mean, variance)


def _by_spread(form: str, variance: Array, gradient: Array) -> Array:
    """From a gradient with respect to the variances to one with respect to the spread."""
    if form == "variance":
        return gradient
    by_spread: Array = gradient * (variance if form == "log_variance" else 2 * np.sqrt(variance))
    return by_spread
