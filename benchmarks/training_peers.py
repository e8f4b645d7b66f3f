"""The peers of a training step: a hand-written one under `torch.compile`, and PyKEEN's training loop.

Each function returns the seconds of one step, timed on a sample of steps once everything is compiled.
"""

import itertools
import time
from functools import partial

import torch
from pykeen.losses import CrossEntropyLoss
from pykeen.models import KG2E
from pykeen.training import SLCWATrainingLoop, TrainingCallback
from pykeen.triples import CoreTriplesFactory

from benchmarks.measure import best_of

DIMENSION, BATCH, SHARING, TEMPERATURE = 64, 1024, 128, 8.0
CHUNKS = {"cpu": (32, 128), "cuda": (128, 512)}  # queries at a time against all entities
GPU_RUNS = 20


def _logits(anchor, relation, candidates):
    """KL scores of (G, Q) queries with (G, K) entities, less the queries' own terms.

    A row is a mean and a log-variance.
    All but the logarithm is a matrix product, unless each query has candidates of its own.
    """
    (head, a), (shift, spread), (mean, b) = (rows.chunk(2, -1) for rows in (anchor, relation, candidates))
    m, w, a, b = head - shift, (-spread).exp(), a.exp(), b.exp()
    logarithms = (a[:, :, None] + b[:, None]).log().sum(-1)
    if anchor.shape[1] == 1:
        quadratic = (w * ((m - mean) ** 2 + b)).sum(-1)[:, None]
    else:
        quadratic = torch.cat([w, -2 * w * m], -1) @ torch.cat([mean * mean + b, mean], -1).mT
        quadratic = quadratic + (w * m * m).sum(-1, keepdim=True)
    return (logarithms - quadratic) / (2 * TEMPERATURE)


def sampled_loss(anchor, relation, answer, negatives):
    """The mean InfoNCE loss of (Q, 2·d) queries and answers, with (G, K, 2·d) negatives that Q / G queries share."""
    positive = _logits(anchor[:, None], relation[:, None], answer[:, None])[:, 0]
    groups = (rows.unflatten(0, (len(negatives), -1)) for rows in (anchor, relation))
    logits = torch.cat([positive, _logits(*groups, negatives).flatten(0, 1)], 1)
    return (logits.logsumexp(1) - logits[:, 0]).mean()


def _full_loss(anchor, relation, answers, entities):
    logits = _logits(anchor[None], relation[None], entities[None])[0]
    return torch.nn.functional.cross_entropy(logits, answers, reduction="sum")


def _tables(triples, sparse):
    counts = int(triples[:, ::2].max()) + 1, 2 * int(triples[:, 1].max()) + 2
    tables = [torch.nn.Embedding(count, 2 * DIMENSION, sparse=sparse, device=triples.device) for count in counts]
    for table in tables:
        torch.nn.init.normal_(table.weight, std=0.3)
    return tables


def _queries(triples):
    h, r, t = triples[torch.randint(len(triples), (BATCH,), device=triples.device)].T
    return torch.cat([h, t]), torch.cat([2 * r, 2 * r + 1]), torch.cat([t, h])


def _seconds(work, device, repeats):
    """The best time of `work`. A GPU runs it many times in a row, so that it waits only at the end."""
    if device == "cpu":
        return best_of(work, repeats)[0]

    def several():
        for _ in range(GPU_RUNS):
            work()
        torch.cuda.synchronize()

    return best_of(several, repeats)[0] / GPU_RUNS


def compiled_sampled(triples, negatives, shared, device="cpu"):
    triples, loss = torch.as_tensor(triples, device=device), torch.compile(sampled_loss, dynamic=False)
    entities, relations = _tables(triples, sparse=True)
    optimiser = torch.optim.SparseAdam([entities.weight, relations.weight], lr=0.01)

    def step():
        anchors, rows, answers = _queries(triples)
        shape = 2 * BATCH // (SHARING if shared else 1), negatives
        drawn = torch.randint(len(entities.weight), shape, device=device)
        anchor, answer, wrong = entities(torch.cat([anchors, answers, drawn.ravel()])).split(
            [2 * BATCH] * 2 + [drawn.numel()]
        )
        optimiser.zero_grad()
        loss(anchor, relations(rows), answer, wrong.unflatten(0, drawn.shape)).backward()
        optimiser.step()

    return _seconds(step, device, 8)


def compiled_against_all(triples, device="cpu"):
    """One chunk of queries is timed, at the better of two sizes, and the optimiser's dense step is added."""
    triples, loss = torch.as_tensor(triples, device=device), torch.compile(_full_loss, dynamic=False)
    entities, relations = _tables(triples, sparse=False)
    optimiser = torch.optim.Adam([entities.weight, relations.weight], lr=0.01, fused=True)

    def chunk(size):
        anchors, rows, answers = (ids[:size] for ids in _queries(triples))
        loss(entities(anchors), relations(rows), answers, entities.weight).backward()

    gradients = min(_seconds(partial(chunk, size), device, 2) * 2 * BATCH / size for size in CHUNKS[device])
    return gradients + _seconds(optimiser.step, device, 2)


class _Clock(TrainingCallback):
    def __init__(self):
        super().__init__()
        self.times = []

    def post_batch(self, epoch, batch, **kwargs):
        self.times.append(time.perf_counter())


def pykeen_step(triples, negatives, steps=4):
    """PyKEEN cannot share negatives, so each triple has `negatives` of its own, for both sides together."""
    counts = int(triples[:, ::2].max()) + 1, int(triples[:, 1].max()) + 1
    sample = CoreTriplesFactory.create(torch.as_tensor(triples[: steps * BATCH]).long(), *counts)
    model = KG2E(triples_factory=sample, embedding_dim=DIMENSION, loss=CrossEntropyLoss(), random_seed=0)
    loop = SLCWATrainingLoop(
        model=model,
        triples_factory=sample,
        negative_sampler_kwargs={"num_negs_per_pos": negatives},
        automatic_memory_optimization=False,
    )
    clock = _Clock()
    loop.train(sample, num_epochs=1, batch_size=BATCH, use_tqdm=False, pin_memory=False, callbacks=clock)
    return min(later - earlier for earlier, later in itertools.pairwise(clock.times))
