"""The gradients of weighted sums of scores, added up block by block in the shapes and forms that were sent."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.arithmetic import KINDS
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops import products
from gausscore_server.ops.gaussians import Array, Gaussians, locate, sum_to
from gausscore_server.ops.operands import Block, Comparison, Operand, Shape, cut, first_not_finite
from gausscore_server.ops.products import Products
from gausscore_server.ops.similarities import Scoring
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
        comparison, targets = comparison.take(rows), _cut(self._targets(comparison), rows)
        if not targets:
            return
        if not products.applies(comparison):
            return (yield from self._add_by_terms(comparison, weights, targets))
        side = products.tile_side(comparison.dimension)
        for block in comparison.blocks(side * side, side):
            yield from pause(*block)
            tile, own = comparison.take(block), _cut(targets, block)
            if expanded := (yield from self.expand(tile)):
                yield from expanded.add(weights[block], slice(0, tile.shape[0]))
                yield from self.collect(expanded, own)
            else:
                yield from self._add_by_terms(tile, weights[block], own)

    def expand(self, comparison: Comparison, scored: bool = False) -> Steps[Products | None]:
        """A comparison as matrix products, if it can be. Its weights are added to those, and `collect` then ends it."""
        return Products.of(comparison, self._dtype, self._pace, scored)

    def collect(self, expanded: Products, targets: Gradients | None = None) -> Steps[None]:
        comparison = expanded.comparison
        targets = self._targets(comparison) if targets is None else targets
        for side, block, found in expanded.gradients():
            operand = comparison.operands[side].take(block)
            shaped = [part.reshape(operand.gaussians.mean.shape) for part in found]
            self._add_operand(comparison.scoring, operand, shaped, _cut(targets, block))
            yield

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

    def _targets(self, comparison: Comparison) -> Gradients:
        """The totals that a comparison adds to, in shapes that broadcast to its operands."""
        targets = {}
        for operand in comparison.operands:
            if (total := self._totals.get((operand.field, "mean"))) is not None:
                targets[operand.field, "mean"] = total.reshape(operand.gaussians.mean.shape)
            if (total := self._totals.get((operand.field, "spread"))) is not None:
                targets[operand.field, "spread"] = operand.spread_view(total)
        return targets

    def _add_by_terms(self, comparison: Comparison, weights: Array, targets: Gradients) -> Steps[None]:
        rows, kind = sum(math.prod(each.rows) for each in comparison.operands), comparison.scoring.similarity
        for block in comparison.blocks(self._way.cells_a_slice(comparison.dimension, rows / weights.size)):
            yield from pause(*block)
            operands, own = comparison.take(block).operands, _cut(targets, block)
            with np.errstate(all="ignore"):
                inputs = [operand.converted(self._dtype) for operand in operands]
                some = weights[block].astype(self._dtype, copy=False)
            for operand, found in zip(operands, self._way.differentiate(KINDS.index(kind), inputs, some), strict=True):
                self._add_operand(comparison.scoring, operand, found, own)

    @np.errstate(all="ignore")
    def _add_operand(self, scoring: Scoring, operand: Operand, found: Sequence[Array], targets: Gradients) -> None:
        """Add the gradients of a sum of divergences by an operand's means and variances."""
        factor = scoring.scale * scoring.formula.factor
        if (target := targets.get((operand.field, "mean"))) is not None:
            target += factor * found[0]
        if (target := targets.get((operand.field, "spread"))) is not None:
            target += factor * sum_to(_by_spread(operand, found[1], self._dtype), target.shape)


def _cut(targets: Gradients, block: Block) -> Gradients:
    return {part: cut(target, block) for part, target in targets.items()}


def _by_spread(operand: Operand, gradient: Array, dtype: np.dtype[Any]) -> Array:
    """From a gradient with respect to the variances to one with respect to the spread."""
    if operand.form == "variance":
        return gradient
    variance = operand.converted(dtype).variance
    by_spread: Array = gradient * (variance if operand.form == "log_variance" else 2 * np.sqrt(variance))
    return by_spread
