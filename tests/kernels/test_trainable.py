"""A back end's training step, against torch's autograd and a plain Adam in float64."""

import math

import numpy as np
import pytest
import torch

from gausscore_server.kernels.arithmetic import KINDS
from gausscore_server.kernels.devices import has_gpu
from gausscore_server.kernels.trainable import HITS, NO_ID, Batch, Objective, Optimiser, Rates, Totals
from gausscore_server.ops.steps import complete
from tests.oracle import _one_thread

RELATIONS = 5
# With an epsilon this large, a step's size depends on its gradient's size, and not only on its sign.
OPTIMISER = Optimiser(Rates(0.1, 0.2, 0.01), Rates(0.05, 0.03, 0.0), 0.8, 0.9, 1.0, 0.11, 1.9)


def objective(similarity="kl", loss="infonce", group=16, negligible=0.0, pull=0.0):
    constant = -1.0 if similarity == "kl" else math.log(2 * math.pi)
    return Objective(
        KINDS.index(similarity), -0.5, constant, group, loss == "bpr", 1.0 if loss == "bpr" else 3.0, negligible, pull
    )


def tables(random, entities, d):
    return {
        name: (random.normal(size=(count, d)).astype("f4") / 2, random.uniform(0.11, 1.9, (count, d)).astype("f4"))
        for name, count in (("entities", entities), ("relations", RELATIONS))
    }


def load(backend, values):
    parameters = backend.parameters(len(values["entities"][0]), *values["relations"][0].shape)
    for name, (mean, variance) in values.items():
        parameters.write(name, 0, mean[:2], variance[:2])
        parameters.write(name, 2, mean[2:], variance[2:])
    return parameters


def read(parameters, values):
    return {name: parameters.read(name, range(len(mean))) for name, (mean, _) in values.items()}


def batch(random, entities, queries, own, shared, sharing):
    def ids(high, *shape, low=0):
        return random.integers(low, high, shape, np.int32)

    listed = np.hstack([ids(entities, queries, 1), ids(entities, queries, own, low=NO_ID)])
    signs, groups = random.choice(np.float32([-1, 1]), queries), -(-queries // sharing)
    return Batch(
        ids(entities, queries),
        ids(RELATIONS, queries),
        signs,
        listed,
        ids(entities, groups, shared, low=NO_ID),
        sharing,
    )


class Reference:
    """The textbook's formulas, with a matrix of all the batch's pairs."""

    def __init__(self, values):
        self.rows = {
            name: torch.tensor(np.stack([mean, np.log(variance, dtype=float)], 1), requires_grad=True)
            for name, (mean, variance) in values.items()
        }
        self.state = {name: np.zeros((3, *rows.shape)) for name, rows in self.rows.items()}

    @_one_thread()
    def differentiate(self, batch, objective):
        ids = np.hstack([batch.listed, batch.shared[np.arange(len(batch.anchors)) // batch.sharing]])
        self.used = {
            "entities": np.setdiff1d(np.append(ids, batch.anchors), NO_ID),
            "relations": np.unique(batch.relations),
        }
        anchor, relation = self.rows["entities"][batch.anchors, None], self.rows["relations"][batch.relations, None]
        other = self.rows["entities"][torch.tensor(ids)]
        x = anchor[..., 0, :] + torch.tensor(batch.signs)[:, None, None] * relation[..., 0, :] - other[..., 0, :]
        query, item = anchor[..., 1, :].exp() + other[..., 1, :].exp(), relation[..., 1, :].exp()
        if KINDS[objective.kind] == "kl":
            scores = -((query + x * x) / item + (item / query).log() - 1).sum(-1) / 2
        else:
            scores = -(x * x / (query + item) + (2 * math.pi * (query + item)).log()).sum(-1) / 2
        real = torch.tensor((ids != NO_ID) & (ids != ids[:, :1]))
        margins = (scores - scores[:, :1]).masked_fill(~real, -math.inf)
        if objective.bpr:
            loss = (torch.nn.functional.softplus(margins).sum(1) / real.sum(1).clamp(min=1)).sum()
        else:
            loss = torch.cat([0 * scores[:, :1], margins / objective.temperature], 1).logsumexp(1).sum()
        regularised = loss - objective.pull * scores[:, 0].sum() / objective.temperature
        self.gradients = dict(zip(self.rows, torch.autograd.grad(regularised, list(self.rows.values())), strict=True))
        ranks = 1 + (margins > 0).sum(1) + (margins == 0).sum(1) / 2
        sums = loss, ranks, 1 / ranks, *(ranks <= k for k in HITS), scores[:, 0], real, scores[real]
        return Totals(*(each.sum().item() for each in sums))

    def update(self, optimiser):
        for name, rates in zip(self.rows, optimiser[:2], strict=True):
            used, rows, (first, second, steps) = self.used[name], self.rows[name].detach().numpy(), self.state[name]
            gradient = self.gradients[name].numpy()[used]
            steps[used] += 1
            first[used] = optimiser.beta1 * first[used] + (1 - optimiser.beta1) * gradient
            second[used] = optimiser.beta2 * second[used] + (1 - optimiser.beta2) * gradient**2
            root = np.sqrt(second[used] / (1 - optimiser.beta2 ** steps[used]))
            direction = first[used] / (1 - optimiser.beta1 ** steps[used]) / (root + optimiser.epsilon)
            rows[used, 0] = rows[used, 0] * (1 - rates.shrink) - rates.mean * direction[:, 0]
            moved = rows[used, 1] - rates.variance * direction[:, 1]
            rows[used, 1] = moved.clip(math.log(optimiser.lowest), math.log(optimiser.highest))

    def assert_equals(self, values):
        for name, (mean, variance) in values.items():
            np.testing.assert_allclose(np.stack([mean, np.log(variance)], 1), self.rows[name].detach(), atol=3e-5)


SHAPES = {  # entities, d, queries, own negatives, shared negatives, sharing
    "shared": (300, 64, 140, 1, 40, 70),
    "shared by many": (60, 5, 300, 0, 33, 300),
    "own": (200, 33, 21, 35, 0, 21),
    "own and shared": (50, 8, 10, 3, 5, 4),
    "many blocks": (900, 2, 130, 0, 1100, 130),
    "blocks of two groups": (90, 260, 6, 2, 930, 3),
    "blocks of own": (700, 3, 35, 600, 0, 35),
    "one query": (9, 1, 1, 1, 0, 1),
}


@pytest.mark.parametrize("loss", ["infonce", "bpr"])
@pytest.mark.parametrize("similarity", ["kl", "expected_likelihood"])
@pytest.mark.parametrize("shape", SHAPES)
def test_steps_are_those_of_autograd_and_adam(backend, shape, similarity, loss):
    if shape != "one query":
        skip_if_interpreted(backend)
    assert_steps_are_right(backend, SHAPES[shape], similarity, loss)


def skip_if_interpreted(backend):
    if not backend.is_host and not has_gpu():
        pytest.skip("too slow for Triton's interpreter; cuda/test_training.py has smaller shapes")


def assert_steps_are_right(backend, shape, similarity, loss, steps=((16, 0.0), (1, 0.2))):
    random, (entities, d, *sizes) = np.random.default_rng(0), shape
    values = tables(random, entities, d)
    parameters, reference = load(backend, values), Reference(values)
    for group, pull in steps:
        options = batch(random, entities, *sizes), objective(similarity, loss, group, pull=pull)
        totals, expected = complete(parameters.differentiate(*options)), reference.differentiate(*options)
        np.testing.assert_allclose(totals, expected, rtol=1e-4, atol=1e-5)
        assert complete(parameters.update(OPTIMISER))
        reference.update(OPTIMISER)
        reference.assert_equals(read(parameters, values))


def test_rows_with_more_uses_than_fit_in_a_slice_get_the_same_steps(backend):
    skip_if_interpreted(backend)
    assert_steps_are_right(backend, (3, 2050, 20, 100, 3, 20), "kl", "bpr", steps=((16, 0.0), (16, 0.0)))


def test_the_uses_of_one_row_are_summed_over_more_slices_as_they_grow(backend):
    if not backend.is_host:
        pytest.skip("a GPU sums a row's uses in parallel")
    random = np.random.default_rng(4)
    parameters, slices = load(backend, tables(random, 4, 1024)), []
    for own in (500, 5000):
        queries = batch(random, 4, 8, own, 0, 8)
        queries.listed[:, 0], queries.listed[:, 1:] = 0, 1
        complete(parameters.differentiate(queries, objective()))
        slices.append(sum(1 for _ in parameters.update(OPTIMISER)))
    assert slices[1] > 5 * slices[0] > 0


def test_the_own_negatives_of_one_query_are_scored_over_more_slices_as_they_grow(backend):
    if not backend.is_host:
        pytest.skip("a GPU scores them in parallel")
    random = np.random.default_rng(5)
    parameters = load(backend, tables(random, 50, 1024))
    short, long = (
        sum(1 for _ in parameters.differentiate(batch(random, 50, 1, own, 0, 1), objective())) for own in (200, 4000)
    )
    assert long > 5 * short


def test_a_step_changes_only_the_rows_that_it_names_and_no_fixed_variance(backend):
    random = np.random.default_rng(1)
    values, queries = tables(random, 400, 7), batch(random, 400, 12, 2, 9, 6)
    parameters = load(backend, values)
    complete(parameters.differentiate(queries, objective()))
    complete(parameters.update(OPTIMISER._replace(entities=Rates(0.1, 0.0, 0.01))))

    mean, variance = read(parameters, values)["entities"]
    named = {*queries.anchors, *queries.listed.flat, *queries.shared.flat} - {NO_ID}
    assert set(np.flatnonzero((mean != values["entities"][0]).any(1))) == named
    assert np.array_equal(variance, values["entities"][1])


def test_negatives_equal_to_the_answer_tie_with_it(backend):
    values = {
        name: (np.ones((count, 3), "f4"), np.ones((count, 3), "f4"))
        for name, count in (("entities", 9), ("relations", 5))
    }
    zero = np.zeros(1, np.int32)
    queries = Batch(zero, zero, np.float32([-1]), np.int32([[1, 2, 3]]), np.int32([[1, 4, 5]]), 1)
    totals = complete(load(backend, values).differentiate(queries, objective()))
    assert (totals.negatives, totals.rank) == (4, 3)
    assert totals.loss == pytest.approx(math.log(5))


def test_dropping_negligible_negatives_changes_the_step_by_about_their_share(backend):
    skip_if_interpreted(backend)
    random = np.random.default_rng(2)
    values, queries, moves = tables(random, 200, 64), batch(random, 200, 50, 1, 150, 50), []
    for negligible in (0.0, 0.01):
        parameters = load(backend, values)
        complete(parameters.differentiate(queries, objective(negligible=negligible)._replace(temperature=1.0)))
        complete(parameters.update(Optimiser(*[Rates(1e4, 0.0, 0.0)] * 2, 0.9, 0.99, 1e4, 0.1, 2.0)))
        moves.append(read(parameters, values)["entities"][0] - values["entities"][0])
    assert np.linalg.norm(moves[1] - moves[0]) <= 0.01 * np.linalg.norm(moves[0])


def test_an_update_reports_means_that_are_too_large(backend):
    random = np.random.default_rng(3)
    parameters = load(backend, tables(random, 20, 4))
    complete(parameters.differentiate(batch(random, 20, 4, 2, 0, 4), objective()))
    assert not complete(parameters.update(OPTIMISER._replace(entities=Rates(1e30, 0.0, 0.0))))
