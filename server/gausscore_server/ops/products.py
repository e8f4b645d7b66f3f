"""All queries against all items by matrix products: two for the gradients, and one for the scores.

Once x² is expanded, each derivative of the KL divergences and of the Wasserstein distance is a sum of a number of
the query times a number of the item. Its weighted sum over the items is then the matrix of weights times a table
of the items' numbers, and likewise over the queries. The KL divergence itself expands in the same way.

Expanding x² cancels digits. With the means centred, the rounding error grows by a small multiple of μ²/v, where μ
and v belong to the side whose variance divides. If that ratio is too large, the products are taken in float64,
or the work is done term by term.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gausscore_server.kernels.cpu.matmul import multiply
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops.gaussians import Array, Gaussians
from gausscore_server.ops.operands import Block, Comparison
from gausscore_server.ops.steps import Steps, mapped, parts, pause

_ITEM = {"kl": 1, "reverse_kl": 0, "wasserstein": 1}  # the reverse is the KL divergence with the roles exchanged
_LEAST_ROWS = 32  # on each side; with fewer, making the tables costs more than the products save
_LARGEST_RATIO = 256  # of μ²/v, for the products to be taken in the operands' own type
_LARGEST_MEAN_RATIO = 6  # of its mean over a row's dimensions, for the scores to keep the accuracy of a scan
_LARGEST_FACTOR = 1e15  # so that no sum of products overflows float32
_SLICE_NUMBERS, _SLICE_TERMS = 1 << 17, 1 << 27  # the means that NumPy takes in a slice, and the terms of a product


def applies(comparison: Comparison) -> bool:
    """Whether a comparison is of many queries with many items, under a similarity that has these products."""
    if comparison.scoring.similarity not in _ITEM or len(comparison.shape) != 2:
        return False
    height, width = comparison.shape
    is_outer = sorted(operand.rows for operand in comparison.operands) == [(1, width), (height, 1)]
    return is_outer and min(height, width, _SLICE_NUMBERS // comparison.dimension) >= _LEAST_ROWS


def tile_side(dimension: int) -> int:
    """The side of a square of weights whose tables are too small to need reserving."""
    return min(4096, _SLICE_NUMBERS // dimension)


def working_bytes(comparison: Comparison) -> int:
    """The memory of a comparison's `Products`: a table and its sums for each side, in float64 at worst."""
    return 2 * sum(comparison.shape) * (2 * comparison.dimension + 2) * 8 if applies(comparison) else 0


class Products:
    """A table for each operand, with a row for each Gaussian, and its sums of the other table under the weights so far.

    A row has d numbers, d more, a 1, and the sum of the Gaussian's own terms in the divergence.
    """

    def __init__(self, comparison: Comparison, dtype: np.dtype[Any], centre: Array, pace: Pace) -> None:
        """Use `of`, which also fills the tables."""
        self.comparison, self._centre, self._pace = comparison, centre, pace
        self.has_scores = False
        """Whether `scores` has the accuracy of a scan."""
        counts, columns = [max(operand.rows) for operand in comparison.operands], 2 * comparison.dimension + 2
        self._tables = [np.empty((count, columns), dtype) for count in counts]
        self._sums = [np.zeros((columns - 1, count), dtype) for count in counts]
        self._order = slice(None, None, 1 if comparison.operands[0].rows[1] == 1 else -1)  # puts the rows' side first

    @staticmethod
    def of(comparison: Comparison, dtype: np.dtype[Any], pace: Pace, scored: bool = False) -> Steps["Products | None"]:
        """None if there are no such products, or if they would lose too many digits even in float64."""
        if not applies(comparison):
            return None
        similarity, centre, ratio, row_ratio = comparison.scoring.similarity, None, 0.0, 0.0
        for rows, block in _parts(comparison, _ITEM[similarity]):
            yield from pause(rows)
            mean, variance = comparison.operands[_ITEM[similarity]].take(block).converted(dtype)
            with np.errstate(all="ignore"):
                centre = mean.mean((0, 1)) if centre is None else centre
                ratios = np.square(mean - centre) / variance
                ratio, row_ratio = np.maximum(ratio, ratios.max()), np.maximum(row_ratio, ratios.sum(-1).max())
        if centre is None or not ratio <= _LARGEST_RATIO * float(np.finfo(dtype).eps / np.finfo(np.float64).eps):
            return None
        products = Products(comparison, dtype if ratio <= _LARGEST_RATIO else np.dtype(np.float64), centre, pace)
        scored &= similarity != "wasserstein" and products._tables[0].dtype == np.float32
        products.has_scores = scored and row_ratio <= _LARGEST_MEAN_RATIO * comparison.dimension
        for side in range(2):
            yield from mapped(products._sums[side])
            for rows, block in _parts(comparison, side):
                yield from pause(rows)
                products._fill(side, rows, block)
        return products

    def scores(self, rows: slice) -> Steps[Array]:
        """Equal items tie, but the last bits differ from those of a scan, so compare these scores with no others."""
        (down, across), scoring, d = self._tables[self._order], self.comparison.scoring, self.comparison.dimension
        factors = np.array([1, -2, 1], np.float32).repeat([d, d, 2]) * np.float32(
            scoring.scale * scoring.formula.factor
        )
        left = down[rows] * factors
        found = yield from mapped(np.empty((len(left), len(across)), np.float32))
        left[:, -2:] = left[:, :-3:-1]  # each side's own terms meet the other's 1
        for columns in self._column_parts(len(left)):
            yield from pause(columns)
            multiply(left, across[columns].T, found[:, columns], self._pace)
        return found

    def add(self, weights: Array, rows: slice) -> Steps[None]:
        """Add the weights of some rows' scores."""
        (down, across), (by_rows, by_columns) = self._tables[self._order], self._sums[self._order]
        for columns in self._column_parts(len(weights)):
            some = weights[:, columns].astype(down.dtype, copy=False)
            for table, right, sums in (
                (across[columns], some.T, by_rows[:, rows]),
                (down[rows], some, by_columns[:, columns]),
            ):
                yield
                if down.dtype == np.float32:
                    multiply(table[:, :-1].T, right, sums, self._pace, adds=True)
                else:
                    with np.errstate(all="ignore"):
                        sums += table[:, :-1].T @ right

    def gradients(self) -> Iterator[tuple[int, Block, Gaussians]]:
        """Those of the weighted sum of the divergences, a slice at a time, with the operand and block of each."""
        for side in range(2):
            for rows, block in _parts(self.comparison, side):
                yield side, block, self._differentiate(side, rows, block)

    def _column_parts(self, height: int) -> Iterator[slice]:
        terms = max(height, _LEAST_ROWS) * max(self.comparison.dimension, _LEAST_ROWS)  # fewer cost about as much
        return parts(self.comparison.shape[1], _SLICE_TERMS // terms)

    def _centred(self, side: int, block: Block) -> Gaussians:
        mean, variance = self.comparison.operands[side].take(block).converted(self._centre.dtype)
        dtype, d = self._tables[0].dtype, self.comparison.dimension
        mean = np.subtract(mean, self._centre, dtype=dtype)
        return Gaussians(mean.reshape(-1, d), variance.astype(dtype, copy=False).reshape(-1, d))

    @np.errstate(all="ignore")
    def _fill(self, side: int, rows: slice, block: Block) -> None:
        (mean, variance), table, scoring = self._centred(side, block), self._tables[side][rows], self.comparison.scoring
        d, is_item = mean.shape[1], side == _ITEM[scoring.similarity]
        if scoring.similarity == "wasserstein":
            first = np.sqrt(variance)
        else:
            first = 1 / variance if is_item else np.square(mean) + variance
        second = mean * first if is_item and scoring.similarity != "wasserstein" else mean
        table[:, :d], table[:, d:-2], table[:, -2] = first, second, 1
        if self.has_scores:
            logs = np.log(variance).sum(1)
            table[:, -1] = np.einsum("ij,ij->i", mean, second) + logs if is_item else scoring.constant(d) - logs
            self.has_scores = bool(max(table.max(), -table.min()) <= _LARGEST_FACTOR)

    @np.errstate(all="ignore")
    def _differentiate(self, side: int, rows: slice, block: Block) -> Gaussians:
        (mean, variance), similarity = self._centred(side, block), self.comparison.scoring.similarity
        sums, d = self._sums[side][:, rows], mean.shape[1]
        first, second, total = (np.ascontiguousarray(part.T) for part in (sums[:d], sums[d:-1], sums[-1:]))
        if similarity == "wasserstein":  # the sums are of √v and μ
            return Gaussians(2 * (total * mean - second), total - first / np.sqrt(variance))
        if side != _ITEM[similarity]:  # of 1/v and μ/v
            return Gaussians(2 * (mean * first - second), first - total / variance)
        offset = total * mean - second  # of μ² + v and μ
        squares = first + mean * (offset - second)  # the weighted sum of x² + the query's variance
        return Gaussians(2 * offset / variance, (total - squares / variance) / variance)


def _parts(comparison: Comparison, side: int) -> Iterator[tuple[slice, Block]]:
    """An operand's Gaussians a slice at a time: as rows of its table, and as a block of the scores."""
    count = max(comparison.operands[side].rows)  # its other axis has length 1, which a block leaves whole
    return ((rows, (rows, rows)) for rows in parts(count, _SLICE_NUMBERS // comparison.dimension))
