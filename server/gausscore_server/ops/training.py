"""A training step: true triples and their negatives to scores, a loss, metrics, and the loss's gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.ops.comparing import HEAD, Scorer
from gausscore_server.ops.gradients import Gradients, Weighted
from gausscore_server.ops.losses import Objective, take_loss
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.metrics import measure
from gausscore_server.ops.operands import Comparison, Operand, between, blocks, cut
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import Steps

_COPIED_AT_ONCE = 1 << 20


class Step(NamedTuple):
    loss: float
    metrics: Metrics
    gradients: Gradients


@dataclass(frozen=True)
class Batch:
    """The (B, 1) comparison of the true triples, a (B, K) one for each side with negatives, and what to measure."""

    true: Comparison
    corrupted: dict[str, Comparison]
    objective: Objective
    ks: list[int]
    ties: str

    @staticmethod
    def of(scoring: Scoring, given: Mapping[str, Operand], objective: Objective, ks: list[int], ties: str) -> "Batch":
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
        true = {name: given[name].seen_as((*rows, 1)) for name in ("head", "relation", "tail") if name in given}
        corrupted = {
            side: Comparison.of(scoring, list({**true, side: negatives}.values()))
            for side in ("head", "tail")
            if (negatives := given.get(f"{side}_negatives"))
        }
        if not corrupted:
            raise InvalidArgument("a training step needs head_negatives, tail_negatives or both")
        return Batch(Comparison.of(scoring, list(true.values())), corrupted, objective, ks, ties)

    @property
    def comparisons(self) -> list[Comparison]:
        """In the order of their columns."""
        return [self.true, *self.corrupted.values()]

    def step(self, score: Scorer, differentiate: Callable[[Weighted], Steps[Gradients]]) -> Steps[Step]:
        ends = np.cumsum([comparison.shape[1] for comparison in self.comparisons])
        matrix = Matrix(np.empty((self.true.shape[0], ends[-1]), self.true.dtype))
        positives, *columns = np.split(matrix.scores, ends[:-1], axis=1)
        positives[...] = yield from score(self.true, None)
        for (side, comparison), target in zip(self.corrupted.items(), columns, strict=True):
            yield
            # A scan of heads rounds otherwise than one of tails, yet a negative equal to the true head must tie.
            table = HEAD if side == "head" and len(comparison.operands) == 3 else None
            twins = positives if table is None else (yield from score(self.true, table))
            negatives = yield from score(comparison, table)
            for block in blocks(target.shape, _COPIED_AT_ONCE):
                yield from between(block)
                target[block] = np.where(negatives[block] == cut(twins, block), cut(positives, block), negatives[block])
        loss = yield from take_loss(matrix, self.objective, gradient=True)
        metrics = yield from measure(matrix, self.ks, self.ties)
        yield
        assert loss.gradient is not None
        weighted = list(zip(self.comparisons, np.split(loss.gradient, ends[:-1], axis=1), strict=True))
        return Step(loss.mean, metrics, (yield from differentiate(weighted)))
