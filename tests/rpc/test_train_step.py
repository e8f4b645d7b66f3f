"""One call for a training step, against the same step in float64 torch."""

import asyncio

import numpy as np
import pytest
import torch

from gausscore import AsyncClient, Gaussian, InvalidArgument
from tests.torch_oracle import draw, leaves, row_losses, similarity

NAMES = ["head", "relation", "tail", "head_negatives", "tail_negatives"]


def batch(rows, head_negatives, tail_negatives, dimension=5, dtype=np.float32, relation=True):
    shapes = [(rows,), (rows,) if relation else None, (rows,), head_negatives, tail_negatives]
    present = {name: shape for name, shape in zip(NAMES, shapes, strict=True) if shape}
    return {"relation": None} | dict(zip(present, draw(present.values(), dimension, dtype), strict=True))


def assert_step_matches_torch(client, given, kind, loss):
    step = client.train_step(**given, kind=kind, loss=loss, temperature=4, ks=[2])
    copies = {name: leaves(each) for name, each in given.items() if each}
    true = {
        name: Gaussian(each.mean[:, None], each.variance[:, None]) for name, each in copies.items() if "_" not in name
    }
    groups = [true] + [true | {name[:4]: each} for name, each in copies.items() if "_" in name]
    scores = torch.cat([similarity([group[name] for name in NAMES if name in group], kind) for group in groups], 1)
    expected = row_losses(scores, loss, 4).mean()
    expected.backward()
    ranks = (scores >= scores[:, :1]).sum(1).numpy()
    assert step.loss == pytest.approx(expected.item(), rel=1e-5)
    assert (step.metrics.mrr, step.metrics.hits[2]) == pytest.approx(((1 / ranks).mean(), (ranks <= 2).mean()), 1e-4)
    assert step.gradients.keys() == copies.keys()
    for name, each in copies.items():
        for found, leaf in zip(step.gradients[name], (each.mean, each.spread), strict=True):
            assert found.shape == leaf.shape
            np.testing.assert_allclose(found, leaf.grad, atol=1e-4 * leaf.grad.abs().max().item())


@pytest.mark.parametrize(
    ("given", "kind", "loss"),
    [
        (batch(4, None, (4, 1)), "kl", "bpr"),
        (batch(4, (1, 3), (4, 2)), "kl", "infonce"),
        (batch(1, (1, 3), None, dtype=np.float64), "expected_likelihood", "bpr"),
        (batch(4, (4, 2), (1, 3), relation=False), "wasserstein", "infonce"),
    ],
)
def test_a_step_matches_torch_on_each_back_end(device_client, given, kind, loss):
    assert_step_matches_torch(device_client, given, kind, loss)


def test_a_large_step_with_log_variances_matches_torch(client):
    given = batch(300, (1, 40), (300, 40), dimension=100)
    logs = {name: Gaussian(each.mean, log_variance=np.log(each.spread)) for name, each in given.items()}
    assert_step_matches_torch(client, logs, "kl", "infonce")


def test_a_negative_equal_to_the_true_entity_ties_on_either_side(client):
    given = batch(200, None, None, dimension=50)
    copies = {
        f"{side}_negatives": Gaussian(given[side].mean[:, None], given[side].spread[:, None])
        for side in ("head", "tail")
    }
    assert client.train_step(**given, **copies, ties="optimistic").metrics.mean_rank == 1
    assert client.train_step(**given, **copies, ties="pessimistic").metrics.mean_rank == 3


def test_frozen_parts_are_not_sent_back(client):
    step = client.train_step(**batch(2, None, (2, 1)), frozen=["relation.mean", "relation.spread", "head.spread"])
    assert sorted(step.gradients) == ["head", "tail", "tail_negatives"]
    assert step.gradients["head"].spread is None


def test_the_asyncio_client_gives_the_same_answers(server, client):
    given = batch(3, (3, 2), None)

    async def ask():
        async with AsyncClient(server.target) as other:
            scores = await other.pair_similarity(given["head_negatives"], Gaussian(np.zeros(5), 1))
            return await asyncio.gather(other.train_step(**given), other.loss(scores), other.metrics(scores)), scores

    (step, loss, metrics), scores = asyncio.run(ask())
    assert (step.loss, loss, metrics) == (client.train_step(**given).loss, client.loss(scores), client.metrics(scores))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (batch(3, None, None), "needs head_negatives, tail_negatives or both"),
        (batch(3, None, (3,)), r"tail_negatives has shape \(3, 5\); it must be \(B, K, d\)"),
        (batch(3, (2, 4), None), r"head_negatives has shape \(2, 4, 5\)"),
        (batch(3, None, (3, 1)) | {"tail": draw([(2,)], 5)[0]}, r"tail has shape \(2, 5\); it must be \(B, d\)"),
        (batch(3, None, (3, 1)) | {"relation": Gaussian(np.ones((3, 5)), [1, 0, 1])}, r"relation.variance\[1\]"),
        (batch(50_000, None, (1, 50_000), dimension=1), "--max-result-bytes"),
    ],
)
def test_a_bad_batch_is_refused_with_its_place(client, given, message):
    with pytest.raises(InvalidArgument, match=message):
        client.train_step(**given)
