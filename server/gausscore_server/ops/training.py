"""A training step: from true triples and their negatives to a loss, metrics, and the loss's gradients.

The step takes a block of rows at a time, from their scores to their gradients, so that its memory does not grow
with rows × negatives.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.kernels.cpu.row_counts import mask_repeats
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops import products
from gausscore_server.ops.comparing import HEAD, Scorer, copy_scores
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.gradients import Gradients, GradientSums
from gausscore_server.ops.losses import Objective, take_loss
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.metrics import measure
from gausscore_server.ops.operands import Comparison, Operand
from gausscore_server.ops.products import Products
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import Steps, mapped, parts, pause

MAX_NEGATIVES = 1 << 21  # of one row, whose loss is taken in one piece while other calls wait
_COMPARED_AT_ONCE = 1 << 20
_BLOCK_CELLS, _MOST_BLOCK_CELLS = 1 << 20, 1 << 24
_BLOCK_ROWS = 1024  # enough to repay reading all shared negatives, and adding to their gradients, for each block
_IN_BATCH_ROWS = 512  # fewer will do, as the tables of in-batch products last for the whole step


class Step(NamedTuple):
    loss: float
    metrics: Metrics
    gradients: Gradients


@dataclass(frozen=True)
class Batch:
    """B rows to train on. A row's scores are those of `true` or of `in_batch`, and then those of `corrupted`."""

    true: Comparison
    """Shape (B, 1)."""
    in_batch: Comparison | None
    """Every row with every row's tail, (B, B), so that the positives lie on the diagonal."""
    item_ids: Array | None
    """Shape (B,). Rows with the same id are not each other's in-batch negatives."""
    corrupted: dict[str, Comparison]
    """Shape (B, K), for each side with negatives."""

    @staticmethod
    def of(scoring: Scoring, given: Mapping[str, Operand], in_batch: bool, item_ids: Array | None) -> "Batch":
        _check_shapes(given)
        [count] = given["head"].rows
        true = {name: given[name].seen_as((count, 1)) for name in ("head", "relation", "tail") if name in given}

        def compare(**replaced: Operand) -> Comparison:
            return Comparison.of(scoring, list({**true, **replaced}.values()))

        sides = [side for side in ("head", "tail") if f"{side}_negatives" in given]
        if not (sides or in_batch):
            raise InvalidArgument("a training step needs head_negatives, tail_negatives or both, or in_batch")
        corrupted = {side: compare(**{side: given[f"{side}_negatives"]}) for side in sides}
        crossed = compare(tail=given["tail"].seen_as((1, count))) if in_batch else None
        batch = Batch(compare(), crossed, None, corrupted)
        if batch.width == 1:
            raise InvalidArgument("the batch has one row, so in_batch finds no negative; send more rows", "in_batch")
        if batch.width - 1 > MAX_NEGATIVES:
            raise InvalidArgument(f"each row has {batch.width - 1:,} negatives; the limit is {MAX_NEGATIVES:,}")
        return batch if item_ids is None else replace(batch, item_ids=_checked_item_ids(item_ids, in_batch, count))

    @property
    def comparisons(self) -> list[Comparison]:
        """In the order of their columns."""
        return [self.in_batch or self.true, *self.corrupted.values()]

    @property
    def width(self) -> int:
        return sum(comparison.shape[1] for comparison in self.comparisons)

    @property
    def block_rows(self) -> int:
        wanted = _BLOCK_ROWS if self.corrupted else _IN_BATCH_ROWS
        most = max(_BLOCK_CELLS // self.width, min(wanted, _MOST_BLOCK_CELLS // self.width))
        return min(most, self.true.shape[0])

    @property
    def working_bytes(self) -> int:
        """A block's scores, their gradient and the parts that they are joined from, and the in-batch products."""
        block = (4 if self.corrupted else 2) * self.block_rows * self.width * self.true.dtype.itemsize
        return block + (products.working_bytes(self.in_batch) if self.in_batch else 0)

    def step(
        self,
        objective: Objective,
        ks: list[int],
        ties: str,
        pace: Pace,
        score: Scorer,
        is_host: bool,
        sums: GradientSums,
    ) -> Steps[Step]:
        count, mean, metrics = self.true.shape[0], 0.0, None
        for comparison in self.comparisons:
            yield from comparison.check_defined()
        # Scores from products may be compared with no others, and a GPU's scan is faster than they are.
        expanded = (yield from sums.expand(self.in_batch, is_host and not self.corrupted)) if self.in_batch else None
        for rows in parts(count, self.block_rows):
            yield from pause(rows)
            matrix = yield from self._score(rows, pace, score, expanded)
            yield
            found = yield from measure(matrix, ks, ties, pace=pace)
            loss = yield from take_loss(matrix, objective, gradient=True, batch_rows=count, pace=pace)
            mean, metrics = mean + loss.mean, found if metrics is None else metrics + found
            assert loss.gradient is not None
            yield from self._add_gradients(rows, loss.gradient, sums, expanded)
            del matrix, loss  # before the next block's are made
        assert metrics is not None
        if expanded:
            yield from sums.collect(expanded)
        return Step(mean, metrics, (yield from sums.finish()))

    def _score(self, rows: slice, pace: Pace, score: Scorer, expanded: Products | None) -> Steps[Matrix]:
        if expanded and expanded.has_scores:
            scores = yield from expanded.scores(rows)
        else:
            scores = yield from score(self.comparisons[0].take((rows,)), None)
        places = np.arange(len(scores))
        columns = places + rows.start if self.in_batch else np.zeros_like(places)
        positives = scores[places, columns][:, None]
        if self.item_ids is not None:
            yield
            mask_repeats(*Matrix(scores, columns).read(slice(0, len(scores))), self.item_ids, scores, pace=pace)
        if self.corrupted:
            first, scores = scores, (yield from mapped(np.empty((len(scores), self.width), scores.dtype)))
            targets = self._split(scores)
            yield from copy_scores(first, targets[0])
            for (side, comparison), target in zip(self.corrupted.items(), targets[1:], strict=True):
                yield
                role = HEAD if side == "head" and len(comparison.operands) == 3 else None
                yield from copy_scores((yield from score(comparison.take((rows,)), role)), target)
                if role == HEAD:
                    # A scan of heads rounds differently from one of tails, yet a copy of the true head must tie.
                    rescored = yield from score(self.true.take((rows,)), HEAD)
                    for run in parts(len(target), _COMPARED_AT_ONCE // target.shape[1]):
                        yield from pause(run)
                        np.copyto(target[run], positives[run], where=target[run] == rescored[run])
        return Matrix(scores, columns if self.in_batch else None, rows.start)

    def _add_gradients(
        self, rows: slice, gradient: Array, sums: GradientSums, expanded: Products | None
    ) -> Steps[None]:
        weighted = list(zip(self.comparisons, self._split(gradient), strict=True))
        if self.in_batch:
            # The positives have the largest weights and the closest means, so they stay out of the matrix products.
            diagonal = np.arange(len(gradient)), np.arange(rows.start, rows.stop)
            weighted.append((self.true, gradient[diagonal][:, None]))
            gradient[diagonal] = 0
        if expanded:
            yield from expanded.add(weighted.pop(0)[1], rows)
        for comparison, weights in weighted:
            yield
            yield from sums.add(comparison, weights, (rows,))

    def _split(self, matrix: Array) -> list[Array]:
        """Each comparison's columns."""
        return np.split(matrix, np.cumsum([comparison.shape[1] for comparison in self.comparisons[:-1]], dtype=int), 1)


def _check_shapes(given: Mapping[str, Operand]) -> None:
    rows = given["head"].rows
    for name, operand in given.items():
        if name.endswith("negatives"):
            fits = len(operand.rows) == 2 and operand.rows[0] in (1, *rows)
            due = "(B, K, d) for each row's own negatives, or (1, K, d) for shared ones"
        else:
            fits, due = len(rows) == 1 and operand.rows == rows, "(B, d)"
        if not fits:
            problem = f"{name} has shape {operand.sent_shapes[0]}; it must be {due}"
            raise InvalidArgument(f"{problem}, where head has {given['head'].sent_shapes[0]}", name)


def _checked_item_ids(ids: Array, in_batch: bool, count: int) -> Array:
    if not in_batch:
        raise InvalidArgument("item_ids masks in-batch negatives only; set in_batch, or leave it out", "item_ids")
    if ids.shape != (count,) or ids.dtype.kind not in "iu":
        problem = f"item_ids is {ids.dtype} of shape {ids.shape}; it must be ({count},) integers, one for each row"
        raise InvalidArgument(problem, "item_ids")
    return ids.astype(np.int64, copy=False)
