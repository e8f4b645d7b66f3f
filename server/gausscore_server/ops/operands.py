"""A caller's Gaussians, given shapes that broadcast together, and the blocks in which they are compared."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.ranges import LARGEST
from gausscore_server.ops.gaussians import Array, Gaussians, broadcast, check_gaussians, locate, refuse, spread_shape
from gausscore_server.ops.similarities import SIMILARITIES, Scoring
from gausscore_server.ops.steps import Steps, parts, pause

Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = tuple[slice, ...]

MAX_DIMENSION = 1 << 18  # one score is never split between slices
_CHECKED_AT_ONCE = 1 << 21
_SHARED_BY = 32  # rows, which repay the cost of reading the candidates that they share
_LARGEST_VARIANCE = LARGEST / 10  # so that a sum of three variances stays within the kernels' range


def working_type(*arrays: Array) -> np.dtype[Any]:
    """float64 if any type holds more than float32 can, else float32. Scalars are ignored, as they are in torch."""
    wide = any(array.ndim and array.dtype in (np.float64, np.int32, np.int64) for array in arrays)
    return np.dtype(np.float64 if wide else np.float32)


def blocks(shape: Shape, most: int) -> Iterator[Block]:
    """Contiguous blocks of at most `most` cells (but at least 1) that cover an array, in order."""
    sizes = [most // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tiles(shape, sizes)


def tiles(shape: Shape, sizes: Sequence[int]) -> Iterator[Block]:
    """Blocks that cover an array, in order, and are at most `sizes` (but at least 1) long on each axis."""
    if not shape:
        return iter([()])
    return ((first, *rest) for first in parts(shape[0], sizes[0]) for rest in tiles(shape[1:], sizes[1:]))


def cut(array: Array, block: Block) -> Array:
    """The part of an array that broadcasts to a block."""
    return array[tuple(part if length > 1 else slice(None) for part, length in zip(block, array.shape, strict=False))]


def first_not_finite(values: Array) -> Steps[Shape | None]:
    """The position of the first NaN or infinity, if there is one."""
    for block in blocks(values.shape, _CHECKED_AT_ONCE):
        yield from pause(*block)
        if not (finite := np.isfinite(values[block])).all():
            return _position(block, ~finite)
    return None


def _position(block: Block, found: Array) -> Shape:
    at = np.unravel_index(found.argmax(), found.shape)
    return tuple(int(i) + (block[axis].start if axis < len(block) else 0) for axis, i in enumerate(at))


@dataclass(frozen=True)
class Operand:
    """One field of checked Gaussians. `gaussians` may have gained axes of length 1 since it was sent."""

    field: str
    gaussians: Gaussians
    form: str
    """The form of the spread: "variance", "log_variance" or "std"."""
    sent_shapes: tuple[Shape, Shape]
    """The shapes of the mean and of the spread, as the caller sent them."""
    has_zero: bool
    """Whether any variance is zero."""

    @staticmethod
    def checked(field: str, mean: Array, spread: Array, form: str, dtype: np.dtype[Any]) -> "Operand":
        gaussians = check_gaussians(mean, spread, form, dtype, field)
        if not mean.size:
            raise InvalidArgument(f"{field} has shape {mean.shape}, with no rows; it needs at least one", field)
        if mean.shape[-1] > MAX_DIMENSION:
            raise InvalidArgument(f"{field} has {mean.shape[-1]:,} dimensions; the limit is {MAX_DIMENSION:,}", field)
        variance = np.asarray(gaussians.variance[tuple(slice(n) for n in _own_shape(field, mean.shape, spread.shape))])
        if dtype == np.float32 and variance.max() > _LARGEST_VARIANCE:
            rule = f"variances above {_LARGEST_VARIANCE:g} need float64"
            refuse(spread, variance.reshape(spread.shape) > _LARGEST_VARIANCE, f"{field}.{form}", rule)
        return Operand(field, gaussians, form, (mean.shape, spread.shape), not variance.min())

    @staticmethod
    def converted_bytes(mean: Array, spread: Array, form: str, dtype: np.dtype[Any]) -> int:
        """The memory that `checked` takes."""
        is_copied = spread.dtype != dtype or form != "variance"
        return int(dtype.itemsize * (mean.size * (mean.dtype != dtype) + spread.size * is_copied))

    @property
    def rows(self) -> Shape:
        """The shape without its last axis, d."""
        return tuple(self.gaussians.mean.shape[:-1])

    def seen_as(self, rows: Shape) -> "Operand":
        """The same operand, with axes of length 1 added so that its rows have this shape."""
        shape = (*rows, self.gaussians.mean.shape[-1])
        return dataclasses.replace(self, gaussians=Gaussians(*(part.reshape(shape) for part in self.gaussians)))

    def take(self, block: Block) -> "Operand":
        """The Gaussians that a block of the scores reads. `sent_shapes` still describes the whole field."""
        mean, variance = self.gaussians
        gaussians = Gaussians(cut(mean, block), cut(variance, block))
        return Operand(self.field, gaussians, self.form, self.sent_shapes, self.has_zero)

    def converted(self, dtype: np.dtype[Any]) -> Gaussians:
        """The Gaussians in the type that their gradients are taken in."""
        mean, variance = (part.astype(dtype, copy=False) for part in self.gaussians)
        if self.has_zero and self.form != "variance" and dtype == np.float64:
            # At zero the derivative of √v is infinite and that of v = std² is zero, but their product has a limit.
            variance = np.where(variance == 0, 1e-300, variance)
        return Gaussians(mean, variance)

    def spread_view(self, values: Array) -> Array:
        """Reshape an array that has the shape of the spread as it was sent, so that it broadcasts to `gaussians`."""
        own = _own_shape(self.field, *self.sent_shapes)
        if math.prod(own) == 1:
            return values.reshape((1,) * self.gaussians.mean.ndim)
        lengths = iter(ours for ours, theirs in zip(own, self.sent_shapes[0], strict=True) if theirs > 1)
        return values.reshape([next(lengths) if length > 1 else 1 for length in self.gaussians.mean.shape])

    def locate_variance(self, position: Shape) -> tuple[str, Shape]:
        """The field and the index under which the caller sent the spread that a position of the broadcast reads."""
        shape = self.spread_view(np.broadcast_to(0, self.sent_shapes[1])).shape
        flat = np.ravel_multi_index(position, shape, mode="clip")
        return f"{self.field}.{self.form}", tuple(map(int, np.unravel_index(flat, self.sent_shapes[1])))


def _own_shape(field: str, mean: Shape, spread: Shape) -> Shape:
    shape = spread_shape(mean, spread, field)
    return (1,) * (len(mean) - len(shape)) + shape


@dataclass(frozen=True)
class Comparison:
    """Head, relation and tail, or query and item, with the same number of axes: d, and at least one more."""

    scoring: Scoring
    operands: tuple[Operand, ...]
    shape: Shape
    """The shape of the scores."""
    first_row: int = 0
    """Where its rows start in the comparison that it was taken from, for error messages."""

    @staticmethod
    def of(scoring: Scoring, operands: Sequence[Operand]) -> "Comparison":
        if len(operands) == 3 and not scoring.formula.triple:
            kinds = " or ".join(name for name, formula in SIMILARITIES.items() if formula.triple)
            raise InvalidArgument(f"kind is {scoring.similarity}, which is for pairs; triples take {kinds}", "kind")
        first, *others = operands
        for other in others:
            if (theirs := other.sent_shapes[0][-1]) != (ours := first.sent_shapes[0][-1]):
                problem = f"{other.field} has {theirs} dimensions and {first.field} has {ours}"
                raise InvalidArgument(f"{problem}; their last axes must be equal", other.field)
        shape = broadcast(**{operand.field: operand.rows for operand in operands})
        axes = max(1, len(shape))
        lined_up = tuple(operand.seen_as((1,) * (axes - len(operand.rows)) + operand.rows) for operand in operands)
        return Comparison(scoring, lined_up, shape)

    @property
    def grid(self) -> Shape:
        """The scores' shape, with an axis even for a single score."""
        return self.shape or (1,)

    @property
    def dimension(self) -> int:
        return self.operands[0].sent_shapes[0][-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        mean: Array = self.operands[0].gaussians.mean
        return mean.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def terms(self) -> int:
        return self.size * self.dimension

    def take(self, block: Block) -> "Comparison":
        """The comparison that gives a block of these scores."""
        shape = (*(part.stop - part.start for part in block), *self.grid[len(block) :])
        first_row = self.first_row + (block[0].start if block else 0)
        return Comparison(self.scoring, tuple(operand.take(block) for operand in self.operands), shape, first_row)

    def blocks(self, cells: int, shared_by: int = _SHARED_BY) -> Iterator[Block]:
        """Blocks of at most so many scores. Where rows share candidates, a block has `shared_by` rows if it can."""
        *leading, width = self.grid
        height = math.prod(leading)
        is_shared = any(each.rows[-1] > 1 and math.prod(each.rows[:-1]) < height for each in self.operands)
        run = max(1, min(width, cells // min(height, shared_by) if is_shared else cells))
        return ((*rows, columns) for rows in blocks(tuple(leading), cells // run) for columns in parts(width, run))

    def check_defined(self) -> Steps[None]:
        """Refuse a variance of zero that the formula would divide by or take the logarithm of."""
        first, second, *tail = self.operands
        sums = {"both": [[second], [first, *tail]], "sum": [list(self.operands)], "": []}
        for summed in sums[self.scoring.formula.positive]:
            if all(operand.has_zero for operand in summed):
                yield from self._refuse_zero_sum(summed)

    def _refuse_zero_sum(self, summed: list[Operand]) -> Steps[None]:
        shape = np.broadcast_shapes(*(operand.rows for operand in summed))
        for block in blocks(shape, _CHECKED_AT_ONCE // 2 // self.dimension):
            yield from pause(*block)
            zero = sum(cut(operand.gaussians.variance, block) for operand in summed) == 0
            if np.any(zero):
                places = [operand.locate_variance(_position(block, np.asarray(zero))) for operand in summed]
                raise InvalidArgument(
                    f"the variance is zero at {' and '.join(locate(*place) for place in places)};"
                    f" {self.scoring.similarity} needs {'their sum' if places[1:] else 'it'} to be positive",
                    *places[0],
                )
