"""The kernel that takes a batch's losses and gradients, one task at a time.

A task is a chunk of queries with a block of their listed entities, a block of shared negatives, or both. Tasks that run
together write to different memory, so the result does not depend on which thread takes which.
"""

from numba import int64

from gausscore_server.kernels.cpu.memory import claim
from gausscore_server.kernels.cpu.training import weights
from gausscore_server.kernels.cpu.training.gradients import push
from gausscore_server.kernels.cpu.training.layout import MATRIX, OBJECTIVE, SCRATCH, WORK, Scratch, Work
from gausscore_server.kernels.cpu.training.scores import gather, score_task
from gausscore_server.kernels.cpu.vector import LANES, floats, load, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import kernel, reads, writes
from gausscore_server.kernels.trainable import Objective

CLEAR, OBSERVE, PUSH = 1, 2, 4
"""What a task does, in this order: zero its shared negatives' gradients; add its negatives to the queries' statistics;
and take its gradients. The block with the answers must be the first to be observed, and the last to be pushed."""


@kernel(MATRIX, WORK, OBJECTIVE, reads(int64, 2), writes(int64), SCRATCH)
def run(values: Floats, work: Work, objective: Objective, tasks: Ints, counter: Ints, scratch: Scratch) -> None:
    """Claim tasks until none is left.

    Each has the chunk's number, its first query and the end of its queries; the first listed column and the number of
    those; the first use of a shared negative and the number of those; and what to do.
    """
    width, scores = work.weights.shape[1], scratch.scores
    while True:
        task = claim(counter, 1)
        if task >= len(tasks):
            return
        chunk, first, stop, column, listed, use, shared, stages = tasks[task]
        has_answers = listed > 0 and column == 0
        negatives = scores[has_answers * LANES : (listed + shared) * LANES]
        if has_answers and stages & OBSERVE:
            gather(values, work, first, stop)
            work.totals[chunk] = 0
        if stages & CLEAR:
            for at in range(use * work.gradients.shape[1], (use + shared) * work.gradients.shape[1], LANES):
                store(work.gradients, at, floats(0))
        for start in range(first, stop, LANES):
            end, statistics = min(start + LANES, stop), work.statistics[chunk, (start - first) // LANES]
            score_task(values, work, objective, start, end, (column, listed, use, shared), scratch)
            if stages & OBSERVE:
                if has_answers:
                    weights.begin(load(scores, 0), statistics)
                weights.observe(objective, negatives, statistics)
            else:
                weights.exponentiate(objective, negatives, statistics)
            if stages & PUSH:
                weights.weigh(objective, negatives, statistics)
                if has_answers:
                    store(scores, 0, weights.conclude(objective, statistics, end - start, work.totals[chunk]))
                lists = len(work.gradients) + start * width + column
                push(objective.kind, values, work, start, end, lists, scores[: listed * LANES])
                push(objective.kind, values, work, start, end, use, scores[listed * LANES : (listed + shared) * LANES])
