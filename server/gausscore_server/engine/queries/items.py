"""An evaluation of queries against a table of items, a run of queries at a time, with its memory reserved.

The compute thread only scores and counts. Worker threads check and sort the lists, and work out the metrics.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore.metrics import Metrics
from gausscore_server.engine.queries.evaluation import Progress
from gausscore_server.engine.queries.item_lists import Candidates, ItemEvaluation, Run
from gausscore_server.engine.queries.scoring import score_lists
from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.interface import Floats, Ints, Rows
from gausscore_server.kernels.scan import Pace
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import relevant
from gausscore_server.ops.ranks import RowResults, RowValues
from gausscore_server.ops.relevant import Thresholds
from gausscore_server.ops.steps import Steps

_QUERY_BYTES = 48  # the lengths of a query's lists
_RELEVANT_BYTES, _EXCLUDED_BYTES = 160, 64  # the temporary arrays for each listed item of a run
_VALUE_BYTES = 48  # for each query of a run and each k
_SCAN_BYTES = 48  # for each value of the queries that are scanned together
_RUN_QUERIES, _RUN_PAIRS = 4096, 1 << 27  # a mean over the orders of tied scores may take a step for each pair


async def evaluate_items(ticket: Ticket, evaluation: ItemEvaluation, progress: Progress) -> Metrics:
    batch, ks, results, metrics = evaluation.batch, evaluation.ks, None, None
    ticket.reserve_long_job()
    if evaluation.per_row:
        ticket.reserve_result(RowResults.row_bytes(ks, with_metrics=True) * len(batch))
        results = RowResults(len(batch), ks, with_metrics=True)
    ticket.reserve_working(size := _QUERY_BYTES * len(batch) + evaluation.candidate_bytes())
    candidates = await ticket.offload(evaluation.candidates, size)
    together = relevant.queries_per_scan(batch.table)
    most = min(_RUN_QUERIES, max(together, _RUN_PAIRS // batch.answers.count))
    runs, most_relevant, most_excluded = await ticket.offload(partial(evaluation.runs, most), size)
    size = _RELEVANT_BYTES * most_relevant + _EXCLUDED_BYTES * most_excluded
    size += _VALUE_BYTES * min(most, len(batch)) * (len(ks) + 4)
    ticket.reserve_working(size + _SCAN_BYTES * min(together, len(batch)) * batch.model.dimension)
    for queries in runs[1:]:  # so that a bad list is refused before any scan, not after most of them
        await ticket.offload(partial(evaluation.resolve, queries, candidates), size)
    progress.total = len(batch)
    for queries in runs:
        run = await ticket.offload(partial(evaluation.resolve, queries, candidates), size)
        found = await _measure(ticket, evaluation, run, candidates, results, size)
        metrics, progress.done = found if metrics is None else metrics + found, queries.stop
    if metrics is None or not metrics.rows:
        raise InvalidArgument("no query has a relevant item among its candidates, so none has a rank", "relevant")
    return results.added_to(metrics) if results else metrics


async def _measure(
    ticket: Ticket, evaluation: ItemEvaluation, run: Run, candidates: Candidates, results: RowResults | None, size: int
) -> Metrics:
    """`size` is about the bytes of the run's temporary arrays."""
    pace = ticket.scheduler.pace

    def score() -> Steps[tuple[Floats, Floats]]:
        scores = yield from score_lists(run.batch, run.relevant, pace)
        yield
        return scores, (yield from score_lists(run.batch, run.excluded, pace)) if len(run.excluded.ids) else scores[:0]

    scores, excluded = await ticket.run(score())
    thresholds = await ticket.offload(partial(Thresholds.sorted, run.relevant.offsets, scores, run.grades), size)
    counts = await ticket.run(_count(run.batch, candidates.rows, thresholds, pace))
    ticket.meters.pairs.inc(len(run.batch) * len(candidates.rows))

    def summarise() -> Metrics:
        lists = thresholds.without(counts, run.excluded.offsets, excluded)
        values = RowValues.of(lists.best(run.candidates[run.ranked]), evaluation.ties, evaluation.ks).with_lists(lists)
        if results:
            results.record(run.queries, run.ranked, values, run.candidates)
        return replace(
            values.summarise(),
            skipped_rows=len(run.candidates) - len(run.ranked),
            skipped_positives=run.skipped_positives,
            positives=len(scores),
            positive_score_sum=float(scores.sum(dtype=np.float64)),
        )

    tied = 8 * int(counts[1].max(initial=0)) * len(run.batch) if evaluation.ties == "expected" else 0
    return await ticket.offload(summarise, size + tied)


def _count(batch: QueryBatch, rows: Rows, thresholds: Thresholds, pace: Pace) -> Steps[Ints]:
    """How many of `rows` score above, and how many at, each threshold: (2, T)."""
    counts = np.empty((2, len(thresholds.scores)), np.int64)
    for part in pace.parts(len(batch), relevant.queries_per_scan(batch.table)):
        yield
        offsets = thresholds.offsets[part.start : part.stop + 1]
        own, opened = slice(offsets[0], offsets[-1]), batch.table.open(batch.take(part).prepare(), pace)
        counts[:, own] = yield from relevant.count_each(opened, rows, offsets - offsets[0], thresholds.scores[own])
    return counts
