"""One case for each RPC: it makes the call, small or in chunks, and checks the answer against the oracle.

To cover a new RPC, add a function here under `@case("ItsName")`. Its `worker` is a `caller.Worker`.
"""

import contextlib

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gausscore
from gausscore import Gaussian
from tests.soak import tables
from tests.soak.tables import CHUNKED_ROWS, ENTITIES, RELATIONS, draw

CASES = {}
CHUNKED_KEYS = 140_000  # this many ids do not fit in one message
TOLERANCE = 1e-3
EVERY_ENTITY = np.arange(ENTITIES)


def case(method):
    return lambda function: CASES.setdefault(method, function)


def assert_close(found, expected):
    assert_allclose(found, expected, atol=TOLERANCE, rtol=1e-5)


def draw_triples(worker, count):
    return worker.random.integers((ENTITIES, RELATIONS, ENTITIES), size=(count, 3))


def draw_ids(worker, chunked):
    return worker.random.integers(ENTITIES, size=CHUNKED_KEYS if chunked else 5)


def draw_matrix(worker, chunked):
    return worker.random.standard_normal((300 if chunked else 3, 1000), np.float32)


@case("Score")
async def score(worker, chunked, model=None):
    triples = draw_triples(worker, CHUNKED_KEYS // 3 if chunked else 4).T
    scores = await worker.call((model or worker.published).score, *triples)
    assert_close(scores, worker.scores(scores.version, *triples))


@case("Stream")
async def stream(worker, chunked):
    async with worker.stream() as model:
        for large in (False, chunked, False):
            await score(worker, large, model)


@case("ScoreCandidates")
async def score_candidates(worker, chunked):
    candidates = draw_ids(worker, chunked)
    scores = await worker.call(worker.published.score_candidates, heads=[1], relations=[2], candidates=candidates)
    assert_close(scores[0], worker.scores(scores.version, 1, 2, EVERY_ENTITY)[candidates])


@case("TopK")
async def top_k(worker, chunked):
    exclude = draw_ids(worker, chunked) // 2
    best = await worker.call(worker.published.top_k, heads=[3], relations=[0], k=5, exclude=exclude)
    scores = worker.scores(best.version, 3, 0, EVERY_ENTITY)
    scores[exclude] = -np.inf
    assert_close(best.scores[0], np.sort(scores)[:-6:-1])
    assert_close(best.scores[0], scores[best.ids[0]])


@case("Evaluate")
async def evaluate(worker, chunked):
    triple = head, relation, tail = draw_triples(worker, 1)[0]
    others = draw_ids(worker, chunked) // 2
    known = np.stack(np.broadcast_arrays(head, relation, others[: CHUNKED_KEYS // 3]), axis=1)
    report = await worker.call(worker.published.evaluate, [triple], known=known, side="tail")
    scores = worker.scores(report.version, head, relation, EVERY_ENTITY)
    leads = np.delete(scores, [tail, *np.unique(known[:, 2])]) - scores[tail]
    assert 1 + (leads > TOLERANCE).sum() <= report.tail.ranks[0] <= 1 + (leads > -TOLERANCE).sum()


@case("EvaluateItems")
async def evaluate_items(worker, chunked):
    name, items, query = worker.new_name(), draw(worker.random, 50), draw(worker.random, 1)
    model = await worker.call(worker.client.put_model, name, entities=items, similarity="kl")
    worker.kept[name], seen = model.version, 1 + draw_ids(worker, chunked) % 20
    with contextlib.suppress(gausscore.NotFound):  # as in `put_model`
        found = await worker.call(model.evaluate_items, query, [[0]], exclude=seen)
        scores = tables.pair_scores(tables.rows(query, 0), tables.rows(items, np.arange(50)))
        leads = np.delete(scores, [0, *np.unique(seen)]) - scores[0]
        assert 1 + (leads > TOLERANCE).sum() <= found.mean_rank <= 1 + (leads > -TOLERANCE).sum()


@case("LookUp")
async def look_up(worker, chunked):
    ids = draw_ids(worker, chunked)
    found = await worker.call(worker.published.look_up, np.array(tables.LABELS, object)[ids])
    assert_array_equal(found.entities, ids)


@case("GetModel")
async def info(worker, _):
    found = await worker.call(worker.published.info)
    assert found.entities == len(worker.tables(found.version)[0].mean)
    return worker.client.model("published", found.version)


@case("ListModels")
async def models(worker, _):
    found = await worker.call(worker.client.models)
    assert {"published", "written"} <= {each.name for each in found}


@case("GetEmbeddings")
async def embeddings(worker, chunked):
    pinned, ids = await info(worker, False), draw_ids(worker, chunked)
    with contextlib.suppress(gausscore.FailedPrecondition):  # another version has been published
        found = await worker.call(pinned.embeddings, entities=ids)
        assert_array_equal(found.mean, worker.tables(pinned.version)[0].mean[ids])


@case("ReadModel")
async def read(worker, chunked):
    pinned = await update(worker, False) if chunked else await info(worker, False)
    with contextlib.suppress(gausscore.FailedPrecondition):
        means = (await worker.call(pinned.read)).entities.mean
        if chunked:
            assert_array_equal(means[worker.updated], tables.marks(worker.updated))
        else:
            assert_array_equal(means, worker.tables(pinned.version)[0].mean)


@case("UpdateModel")
async def update(worker, chunked):
    row = next(worker.unwritten_rows)
    rows = [row, *(tables.WORKERS * tables.ROWS_PER_WORKER + np.arange(CHUNKED_ROWS if chunked else 0))]
    change = np.array(rows), Gaussian(tables.marks(rows), np.ones((len(rows), tables.DIMENSION), np.float32))
    pinned = await worker.call(worker.client.model("written").update, entities=change)
    worker.updated.append(row)
    return pinned


@case("PutModel")
async def put_model(worker, chunked):
    name, items = worker.new_name(), draw(worker.random, CHUNKED_ROWS if chunked else 3)
    model = await worker.call(worker.client.put_model, name, entities=items, similarity="kl")
    worker.kept[name] = model.version
    with contextlib.suppress(gausscore.NotFound):  # by a replica that stands in for the written one, and lags behind it
        scores = await worker.call(model.score_items, 0, 2)
        assert_close(scores, tables.pair_scores(tables.rows(items, 0), tables.rows(items, 2)))


@case("RollbackModel")
async def rollback(worker, _):
    name, first, second = worker.new_name(), draw(worker.random, 3), draw(worker.random, 3)
    old = await worker.call(worker.client.put_model, name, entities=first, similarity="kl")
    new = await worker.call(worker.client.put_model, name, entities=second, similarity="kl", replaces=old.version)
    restored = await worker.call(worker.client.rollback, name, replaces=new.version)
    assert restored.version == old.version
    worker.kept[name] = old.version


@case("DeleteModel")
async def delete_model(worker, _):
    await put_model(worker, False)
    for name in list(worker.kept)[:-1]:
        del worker.kept[name]  # whatever the outcome, it need not survive
        with contextlib.suppress(gausscore.NotFound):
            await worker.call(worker.client.delete_model, name)
            worker.deleted.append(name)


@case("Similarity")
async def similarity(worker, chunked):
    triples = [draw(worker.random, CHUNKED_ROWS if chunked else 3) for _ in range(3)]
    assert_close(await worker.call(worker.client.similarity, *triples), tables.triple_scores(*triples))


@case("PairSimilarity")
async def pair_similarity(worker, chunked):
    pairs = [draw(worker.random, CHUNKED_ROWS if chunked else 3) for _ in range(2)]
    assert_close(await worker.call(worker.client.pair_similarity, *pairs), tables.pair_scores(*pairs))


@case("Loss")
async def loss(worker, chunked):
    scores = draw_matrix(worker, chunked)
    found = await worker.call(worker.client.loss, scores, kind="infonce")
    assert_close(found.value, infonce(scores))


@case("Metrics")
async def metrics(worker, chunked):
    scores = draw_matrix(worker, chunked)
    found = await worker.call(worker.client.metrics, scores, ties="pessimistic")
    assert_close(found.mean_rank, (scores >= scores[:, :1]).sum(1).mean())


@case("TrainStep")
async def train_step(worker, chunked):
    query, item = draw(worker.random, 2), draw(worker.random, 2)
    negatives = draw(worker.random, 2, CHUNKED_ROWS // 2 if chunked else 3)
    step = await worker.call(worker.client.train_step, query, None, item, tail_negatives=negatives, loss="infonce")
    wrong = tables.pair_scores(tables.rows(query, np.s_[:, None]), negatives)
    assert_close(step.loss, infonce(np.column_stack([tables.pair_scores(query, item), wrong])))


@contextlib.asynccontextmanager
async def training(worker, count=20):
    """A trainer and its triples. It is lost with its server."""
    triples = draw_triples(worker, count)

    def trainer(timeout):
        made = worker.client.trainer(triples, dimension=4, negatives=2, timeout=timeout)
        return made.__aenter__() if isinstance(made, gausscore.AsyncTrainer) else made

    made = await worker.call(trainer)
    try:
        with contextlib.suppress(gausscore.NotFound):
            yield made, triples
    finally:
        await worker.call(made.close)


@case("CreateTrainer")
@case("GetTrainer")
@case("DeleteTrainer")
async def create_trainer(worker, chunked):
    async with training(worker, CHUNKED_KEYS // 3 if chunked else 20) as (trainer, triples):
        assert (await worker.call(trainer.info)).triples == len(triples)


@case("TrainEpoch")
@case("SnapshotTrainer")
async def train_epoch(worker, _):
    async with training(worker) as (trainer, triples):
        assert (await worker.call(trainer.epoch)).metrics.rows == 2 * len(triples)
        snapshot = await worker.call(trainer.snapshot)
        assert_array_equal((await worker.call(snapshot.read)).known, np.unique(triples, axis=0))


@case("TrainBatch")
async def train_batch(worker, chunked):
    async with training(worker) as (trainer, triples):
        wrong = np.full(CHUNKED_KEYS if chunked else 5, triples[0, 0])
        result = await worker.call(trainer.step, triples[:1], tail_negatives=wrong)
        assert result.metrics.negatives == len(wrong) * (triples[0, 0] != triples[0, 2])


def infonce(scores):
    return np.mean(np.logaddexp.reduce(scores.astype(np.float64), axis=1) - scores[:, 0])
