"""The arrays of a training step on the GPU, and its launches in order.

Shared negatives are scored a block at a time. Every block is scored once for the softmax's denominator. All but the
last are scored again for the gradients, so a step whose negatives fit one block has eight launches of these kernels.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gausscore_server.kernels.arithmetic import FRACTION, KL, LIKELIHOOD, WEIGHTED
from gausscore_server.kernels.cuda.jit import INTERPRETED, Kernel, Tile
from gausscore_server.kernels.cuda.training import gradients, scores, updates, weights
from gausscore_server.kernels.trainable import Batch, Objective, Optimiser

_FORMS = {KL: WEIGHTED, LIKELIHOOD: FRACTION}
_ANY_FORM = 0
_OPEN, _OBSERVE, _CLOSE, _WEIGH = (each.value for each in (weights.OPEN, weights.OBSERVE, weights.CLOSE, weights.WEIGH))
# A block's scores take this much of what `batch_bytes` allows for each query and for each shared id.
_QUERY_SCORES, _SHARED_SCORES = 1024, 48
_GRADIENT_COST, _SCATTERED_COST = 2, 16  # a term's derivatives, and a term that reads its own row, in scored terms


class Tiles(NamedTuple):
    prepare: Tile = Tile(layers=1, queries=2, lanes=64)
    score_shared: Tile = Tile(layers=2, queries=16, lanes=64, careful=False)
    score_listed: Tile = Tile(layers=1, queries=4, lanes=32)
    weigh: Tile = Tile(layers=1, queries=1, lanes=256)
    shared_gradients: Tile = Tile(layers=16, queries=4, lanes=8, careful=False)  # a warp reads four adjacent rows
    listed_gradients: Tile = Tile(layers=4, queries=4, lanes=8)
    step: Tile = Tile(layers=8, queries=1, lanes=64)


GPU_TILES = Tiles()
TILES = GPU_TILES
if INTERPRETED:  # an interpreted operation costs mostly a fixed time, so few programs are best
    _SCORES, _GRADIENTS = (Tile(1, 128, 128, False), Tile(1, 256, 64)), (Tile(32, 128, 8, False), Tile(8, 256, 8))
    TILES = Tiles(Tile(1, 256, 64), *_SCORES, Tile(1, 256, 128), *_GRADIENTS, Tile(8, 256, 32))

VARIANTS = [(scores.prepare, _ANY_FORM, GPU_TILES.prepare), (weights.weigh, _ANY_FORM, GPU_TILES.weigh)] + [
    variant
    for kind, form in _FORMS.items()
    for variant in (
        (scores.score, form, GPU_TILES.score_shared),
        (scores.score, form, GPU_TILES.score_listed),
        (gradients.by_queries, kind, GPU_TILES.shared_gradients),
        (gradients.by_queries, kind, GPU_TILES.listed_gradients),
        (gradients.by_negatives, kind, GPU_TILES.shared_gradients),
        (updates.step, kind, GPU_TILES.step),
    )
]


class Launch(NamedTuple):
    kernel: Kernel
    form: int
    tile: Tile
    programs: int
    terms: int  # the cost of them all
    arguments: tuple[Any, ...]  # those after the number of the first program


class Pairs(NamedTuple):
    """Query q meets the uses from `first_use + q // sharing · pitch` on. The kernels take the fields in this order."""

    sharing: int
    first_use: int
    pitch: int
    columns: int
    values: torch.Tensor  # (Q, columns); the scores, and later the weights


def _tiles(count: int, size: int) -> int:
    return -(-count // size)


class Plan:
    """The arrays for batches of one shape. `layout` describes them."""

    def __init__(self, cells: torch.Tensor, dimension: int, batch: Batch) -> None:
        self.shape = self.shape_of(batch)
        count, width, negatives, sharing = self.shape
        self._cells, self._dimension, self._count = cells, dimension, count
        self._quads, self._height = cells.shape[:2]
        stored, floats = 2 * count + batch.shared.size, cells.new_empty
        uses = stored + count * width
        self._staged = torch.empty(uses + count, dtype=torch.int32, device="cpu", pin_memory=cells.is_cuda)
        self._sent = floats(uses + count, dtype=torch.int32)
        self._rows, self._signs = self._sent[:uses], self._sent[uses:]
        self._operands, self._gathered = floats((2, self._quads, count, 3, cells.shape[-1]))
        self._offsets, self._gradients = floats(count), floats((stored, 2, self._quads * cells.shape[-1]))
        doubles = partial(floats, dtype=torch.float64)
        self._statistics, self.totals = (
            doubles((count, weights.STATISTICS.value)),
            doubles((weights.TOTALS.value, count)),
        )

        block = _QUERY_SCORES + _SHARED_SCORES * batch.shared.size // count
        block -= block % TILES.score_shared.rows
        values = floats((count, max(1, min(block, negatives))))
        self._listed = Pairs(1, stored, width, width, floats((count, width)))
        self._blocks = [
            Pairs(sharing, 2 * count + start, negatives, min(block, negatives - start), values)
            for start in range(0, max(1, negatives), block)
        ]

    @staticmethod
    def shape_of(batch: Batch) -> tuple[int, int, int, int]:
        count, width = batch.listed.shape
        return count, width, batch.shared.shape[1], min(batch.sharing, count)

    def upload(self, batch: Batch, entities: int) -> None:
        """Send a batch in one transfer, without waiting for it."""
        parts = batch.anchors, batch.relations + entities, batch.shared.ravel(), batch.listed.ravel(), batch.signs
        np.concatenate(parts, out=self._staged.numpy(), casting="unsafe")
        self._sent.copy_(self._staged, non_blocking=True)

    def differentiate(self, objective: Objective) -> Iterator[Launch]:
        *earlier, last = self._blocks
        yield self._prepare(objective)
        yield self._score(objective, self._listed)
        for block in self._blocks:
            yield self._score(objective, block)
            stages = _OPEN * (block is self._blocks[0]) | _OBSERVE | (_CLOSE | _WEIGH) * (block is last)
            yield self._weigh(objective, block, stages)
        yield self._by_queries(objective, self._listed)
        for block in (last, *earlier):
            if block is not last:
                yield self._score(objective, block)
                yield self._weigh(objective, block, _WEIGH)
            yield self._by_queries(objective, block)
            yield self._by_negatives(objective, block)

    def update(self, kind: int, state: tuple[Any, ...], optimiser: Optimiser) -> Iterator[Launch]:
        """`state` has the arguments of `updates.step` from the moments to the flag."""
        uses, listed = len(self._rows), self._listed
        order = *self._rows.sort(stable=True), uses
        work = self._gradients, listed.first_use, listed.values, listed.columns, self._gathered, self._count
        entities, relations, beta1, beta2, *bounds = optimiser
        options = map(float, (*entities, *relations, 1 - beta1, 1 - beta2, *bounds))
        arguments = self._cells, self._height, self._dimension, *state, *order, *work, *options
        terms = 4 * _SCATTERED_COST * uses * self._dimension
        yield Launch(updates.step, kind, TILES.step, _tiles(uses, TILES.step.queries), terms, arguments)

    def _prepare(self, objective: Objective) -> Launch:
        batch = self._cells, self._height, self._dimension, self._rows, self._signs, self._count
        outputs = self._operands, self._offsets, self._gathered, self._gradients
        arguments = *batch, objective.kind, float(objective.factor), float(objective.constant), *outputs
        programs, terms = _tiles(self._count, TILES.prepare.queries), _SCATTERED_COST * self._count * self._dimension
        return Launch(scores.prepare, _ANY_FORM, TILES.prepare, programs, 4 * terms, arguments)

    def _score(self, objective: Objective, pairs: Pairs) -> Launch:
        tile = TILES.score_listed if pairs.sharing == 1 or objective.group == 1 else TILES.score_shared
        programs = self._query_tiles(pairs, tile) * _tiles(pairs.columns, tile.rows)
        queries = self._operands, self._offsets, float(objective.factor), objective.group
        arguments = *self._leading(pairs), *queries, self._listed.first_use, self._listed.columns
        return Launch(scores.score, _FORMS[objective.kind], tile, programs, self._terms(pairs, tile), arguments)

    def _weigh(self, objective: Objective, block: Pairs, stages: int) -> Launch:
        listed = self._listed
        loss = int(objective.bpr), 1 / objective.temperature, float(objective.factor), float(objective.pull)
        values = listed.values, listed.columns, block.values, block.columns
        arguments = self._count, stages, *values, *loss, self._statistics, self.totals
        terms = _SCATTERED_COST * self._count * (block.columns + listed.columns)
        return Launch(weights.weigh, _ANY_FORM, TILES.weigh, _tiles(self._count, TILES.weigh.queries), terms, arguments)

    def _by_queries(self, objective: Objective, pairs: Pairs) -> Launch:
        tile = TILES.listed_gradients if pairs.sharing == 1 else TILES.shared_gradients
        programs = self._query_tiles(pairs, tile) * _tiles(self._quads, tile.lanes) if pairs.columns else 0
        arguments = *self._leading(pairs), self._gathered, self._gradients, self._signs
        terms = _GRADIENT_COST * self._terms(pairs, tile)
        return Launch(gradients.by_queries, objective.kind, tile, programs, terms, arguments)

    def _by_negatives(self, objective: Objective, block: Pairs) -> Launch:
        tile, groups = TILES.shared_gradients, _tiles(self._count, block.sharing)
        programs = groups * _tiles(block.columns, tile.queries) * _tiles(self._quads, tile.lanes)
        arguments = *self._leading(block), self._gathered, self._gradients
        terms = _GRADIENT_COST * self._terms(block, tile)
        return Launch(gradients.by_negatives, objective.kind, tile, programs, terms, arguments)

    def _leading(self, pairs: Pairs) -> tuple[Any, ...]:
        return self._cells, self._height, self._quads, self._rows, self._count, *pairs

    def _query_tiles(self, pairs: Pairs, tile: Tile) -> int:
        sharing = self._count if tile.careful else pairs.sharing
        return _tiles(self._count, sharing) * _tiles(sharing, tile.queries)

    def _terms(self, pairs: Pairs, tile: Tile) -> int:
        return self._count * pairs.columns * self._dimension * (_SCATTERED_COST if tile.careful else 1)
