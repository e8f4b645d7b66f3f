import tracemalloc

import numpy as np
import pytest

from gausscore import Gaussian
from gausscore.errors import FailedPrecondition, InvalidArgument
from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.scan import Pace
from gausscore_server.models import model
from gausscore_server.models.building import Builder, Column
from gausscore_server.models.known import NO_TRIPLES
from gausscore_server.ops.steps import complete
from gausscore_server.training.sampler import Sampler
from gausscore_server.training.settings import GraphSize, TrainingSettings
from gausscore_server.training.trainer import Trainer, footprint
from tests import oracle
from tests.kernels.backends import opened

SIZE = GraphSize(200, 3, 600)
TRIPLES = np.array([(h, r, (h + 7 * (r + 1)) % 200) for h in range(200) for r in range(3)])


def make(triples=TRIPLES, size=SIZE, start=None, **chosen):
    settings = TrainingSettings.for_graph(
        size, start, **({} if start else {"dimension": 8}) | {"negatives": 16} | chosen
    )
    return complete(Trainer.create(opened("cpu"), triples, size, settings, start))


def tables(trainer):
    complete(trainer.settle())
    counts = trainer.size.entities, trainer.size.relations * trainer.settings.scoring.rows_per_relation
    return [Gaussian(*trainer.read(name, range(n))) for name, n in zip(("entities", "relations"), counts, strict=True)]


def bits(trainer):
    return b"".join(table.mean.tobytes() + table.variance.tobytes() for table in tables(trainer))


def resident(settings, **given):
    arrays = {(name, part): getattr(table, part) for name, table in given.items() for part in ("mean", "variance")}
    builder = Builder(settings, [Column(*key, array.dtype, array.shape) for key, array in arrays.items()])
    builder.tables = {name: opened("cpu").allocate(*shape) for name, shape in builder.shapes.items()}
    for column, array in zip(builder.columns, arrays.values(), strict=True):
        builder.add(column, range(len(array)), array)
    return model.Model(complete(builder.finish(None, None, NO_TRIPLES)), builder.tables)


@pytest.mark.parametrize(
    "chosen",
    [
        {},
        {"similarity": "expected_likelihood"},
        {"loss": "bpr"},
        {"shared_negatives": False},
        {"negatives": "all"},
        {"inverse_relations": False},
        {"fixed_variance": True},
    ],
    ids=str,
)
def test_epochs_learn_a_graph(chosen):
    trainer = make(epochs=10, dimension=32, **chosen)
    first, *_, last = (complete(trainer.epoch()) for _ in range(10))
    assert (last.epochs, last.metrics.rows) == (10, 2 * len(TRIPLES))
    assert last.loss < first.loss and last.learning_rate < first.learning_rate
    entities, relations = tables(trainer)
    h, r, t = TRIPLES.T
    rows = r * trainer.settings.scoring.rows_per_relation
    parts = oracle.rows(entities, h[:, None]), oracle.rows(relations, rows[:, None]), entities
    scores = oracle.triple_scores(trainer.settings.scoring.similarity, *parts)
    assert ((scores > scores[np.arange(len(t)), t, None]).sum(1) < 10).mean() > 0.9  # by chance, 0.05
    assert (np.ptp(entities.variance) == np.ptp(relations.variance) == 0) == trainer.settings.fixed_variance


@pytest.mark.parametrize("inverse", [True, False])
@pytest.mark.parametrize("shapes", [((4,), None), (None, (5, 3)), ((5, 2), (1, 6)), ((3,), (7,))], ids=str)
def test_a_step_on_the_callers_negatives_has_the_loss_of_the_models_scores(inverse, shapes):
    trainer, random = make(inverse_relations=inverse, temperature=2.0), np.random.default_rng(0)
    complete(trainer.epoch())
    (entities, relations), (h, r, t) = tables(trainer), TRIPLES[:5].T[..., None]
    tails, heads = (None if shape is None else random.integers(100, 200, shape) for shape in shapes)

    def losses(head, row, tail):
        scores = oracle.triple_scores("kl", *map(oracle.rows, (entities, relations, entities), (head, row, tail))) / 2
        return list(np.logaddexp.reduce(scores, axis=1) - scores[:, 0])

    def candidates(answers, negatives):
        return np.hstack([answers, np.broadcast_to(negatives, (5, negatives.shape[-1]))])

    expected = [] if tails is None else losses(h, 2 * r if inverse else r, candidates(t, tails))
    if heads is not None:
        expected += losses(t, 2 * r + 1, candidates(h, heads)) if inverse else losses(candidates(h, heads), r, t)
    progress = complete(trainer.step(TRIPLES[:5], tails, heads))
    assert (progress.loss, progress.metrics.rows) == (pytest.approx(np.mean(expected), rel=1e-4), len(expected))


@pytest.mark.parametrize("count", [1, 2, 5, 64, 257, 40_000])
def test_an_epoch_takes_each_triple_once_in_an_order_of_its_own(count):
    size, triples = GraphSize(count, 1, count), np.int32([(i, 0, 0) for i in range(count)])
    sampler = Sampler(triples, size, TrainingSettings.for_graph(size))
    halves = slice(0, count // 2), slice(count // 2, count)
    orders = [
        np.concatenate([complete(sampler.triples(epoch, half))[:, 0] for half in halves]).tolist() for epoch in (0, 1)
    ]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(count))
    assert count < 64 or orders[0] != orders[1]


@pytest.mark.parametrize("chosen", [{"negatives": 128}, {"shared_negatives": False}, {"negatives": "all"}], ids=str)
def test_a_seed_gives_the_same_model_on_any_number_of_threads_and_at_any_pace(chosen, monkeypatch):
    models = []
    for threads, seed in ((1, 1), (4, 1), (4, 2)):
        monkeypatch.setattr(cores, "count", lambda threads=threads: threads)
        trainer = make(size=SIZE._replace(entities=2500), dimension=64, batch=300, seed=seed, **chosen)
        complete(trainer.epoch(Pace(is_shared=threads == 1)))
        models.append(bits(trainer))
    assert models[0] == models[1] != models[2]


def test_an_epoch_that_is_abandoned_again_and_again_gives_the_same_model():
    size = SIZE._replace(entities=30_000)
    whole, broken = (make(size=size, negatives="all", batch=300) for _ in range(2))
    slices = sum(1 for _ in whole.epoch())
    for stop in range(1, slices, 7):
        if not broken.epochs:
            epoch = broken.epoch()
            list(zip(range(stop), epoch, strict=False))
            epoch.close()
    if not broken.epochs:
        complete(broken.epoch())
    assert broken.steps == whole.steps and bits(broken) == bits(whole)


def test_a_step_that_is_abandoned_is_taken_whole_or_not_at_all():
    size, seen = SIZE._replace(entities=25_000), set()
    trainer = make(size=size, negatives="all", dimension=64)
    before, slices = bits(trainer), sum(1 for _ in trainer.step(TRIPLES[:2]))
    for stop in (1, slices):
        broken = make(size=size, negatives="all", dimension=64)
        step = broken.step(TRIPLES[:2])
        list(zip(range(stop), step, strict=False))
        step.close()
        assert bits(broken) == (bits(trainer) if broken.steps else before)
        seen.add(broken.steps)
    assert seen == {0, 1}


@pytest.mark.parametrize(
    "chosen", [{"negatives": 1000}, {"negatives": "all"}, {"shared_negatives": False, "negatives": 300}], ids=str
)
def test_a_trainer_takes_no_more_memory_than_its_footprint(chosen):
    make()  # so that loading the kernels is not counted
    size, threads = SIZE._replace(entities=20_000), 2e6 * cores.count()
    tracemalloc.start()
    try:
        trainer = make(size=size, dimension=33, batch=600, **chosen)
        created, setting_up = tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        complete(trainer.epoch())
        training = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    needs = footprint(size, trainer.settings)
    assert created < training < needs.device + needs.host + threads
    assert setting_up < sum(needs) + threads


def test_training_goes_on_from_a_resident_model_with_rows_added():
    random = np.random.default_rng(0)
    entities, relations = oracle.gaussians(random, 150, 6), oracle.gaussians(random, 2, 6)
    entities.variance[0] = 1e-9
    start = resident(model.Settings("expected_likelihood", scale=2.0), entities=entities, relations=relations)
    trainer = make(start=start)
    assert trainer.settings.scoring == start.catalogue.settings
    for table, old, count in zip(tables(trainer), (entities, relations), (200, 3), strict=True):
        assert table.mean.shape == (count, 6)
        assert np.array_equal(table.mean[: len(old.mean)], old.mean)
        assert np.array_equal(table.variance[: len(old.mean)], old.variance)
    first, *_, last = (complete(trainer.epoch()) for _ in range(5))
    assert last.loss < first.loss
    with pytest.raises(InvalidArgument, match="dimension is 7, but the model to start from has 6"):
        make(start=start, dimension=7)


def test_an_update_that_fails_half_way_ends_the_trainer(monkeypatch):
    def update(*_):
        yield
        raise MemoryError

    trainer = make()
    monkeypatch.setattr(type(opened("cpu").parameters(1, 1, 1)), "update", update)
    with pytest.raises(MemoryError):
        complete(trainer.step(TRIPLES))
    with pytest.raises(FailedPrecondition, match="step 1 failed during its update"):
        complete(trainer.settle())


def test_divergence_names_its_step_and_ends_the_trainer():
    trainer = make(learning_rate=1e30)
    for work in (trainer.epoch(), trainer.step(TRIPLES), trainer.settle()):
        with pytest.raises(FailedPrecondition, match="diverged at step 1:"):
            complete(work)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"similarity": "wasserstein"}, "similarity is 'wasserstein'; training takes kl or expected_likelihood"),
        ({"loss": "hinge"}, "loss is 'hinge'"),
        ({"dimension": 0}, "dimension is 0; it must be from 1"),
        ({"negatives": "some"}, "negatives is 'some'.* or \"all\""),
        ({"learning_rate": float("nan")}, "learning_rate is nan"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_bad_settings_are_named(chosen, message):
    with pytest.raises(InvalidArgument, match=message):
        TrainingSettings.for_graph(SIZE, **chosen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[[0, 3, 0]]], r"batch\[0, 1\] is 3; the trainer has 200 entities and 3 relations"),
        ([[[0, 0]]], r"batch has shape \(1, 2\)"),
        ([[[0, 0, 1]], [200]], r"tail_negatives\[0\] is 200"),
        ([[[0, 0, 1]], [1], [[1], [2]]], r"head_negatives has shape \(2, 1\)"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(arguments, message):
    trainer = make()
    before = bits(trainer)
    with pytest.raises(InvalidArgument, match=message):
        complete(trainer.step(*map(np.array, arguments)))
    assert bits(trainer) == before
