"""One call for a training step, against the same step in float64 torch."""

import asyncio

import numpy as np
import pytest
import torch

import gausscore.torch
from gausscore import AsyncClient, Gaussian, InvalidArgument
from tests.torch_oracle import draw, leaves, row_losses, similarity

NAMES = ["head", "relation", "tail", "head_negatives", "tail_negatives"]
TIES = ["optimistic", "pessimistic"]


def batch(rows, head_negatives, tail_negatives, dimension=5, dtype=np.float32, relation=True):
    shapes = [(rows,), (rows,) if relation else None, (rows,), head_negatives, tail_negatives]
    present = {name: shape for name, shape in zip(NAMES, shapes, strict=True) if shape}
    return {"relation": None} | dict(zip(present, draw(present.values(), dimension, dtype), strict=True))


def assert_step_matches_torch(client, given, kind, loss, in_batch=False, item_ids=None, temperature=4):
    options = {"in_batch": in_batch, "item_ids": item_ids, "temperature": temperature}
    step = client.train_step(**given, kind=kind, loss=loss, ks=[2], **options)
    copies = {name: leaves(each) for name, each in given.items() if each}
    true = {
        name: Gaussian(each.mean[:, None], each.variance[:, None]) for name, each in copies.items() if "_" not in name
    }
    groups = [true] + [true | {name[:4]: each} for name, each in copies.items() if "_" in name]
    columns = [similarity([group[name] for name in NAMES if name in group], kind) for group in groups]
    if in_batch:
        rows = torch.arange(len(given["tail"].mean))
        ids, others = rows if item_ids is None else torch.as_tensor(item_ids), (rows[:, None] + rows[1:]) % len(rows)
        crossed = similarity([(true | {"tail": copies["tail"]})[name] for name in NAMES if name in true], kind)
        columns.append(crossed.masked_fill(ids[:, None] == ids, -torch.inf).gather(1, others))
    scores = torch.cat(columns, 1)
    expected = row_losses(scores, loss, temperature).mean()
    expected.backward()
    ranks = (scores >= scores[:, :1]).sum(1).numpy()
    assert step.metrics.negatives == scores[:, 1:].isfinite().sum()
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


@pytest.mark.parametrize(
    ("given", "kind", "loss"),
    [
        (batch(33, None, None, relation=False), "kl", "infonce"),
        (batch(5, None, (1, 3), dtype=np.float64, relation=False), "expected_likelihood", "bpr"),
        (batch(5, (5, 2), None), "kl", "infonce"),
    ],
)
def test_an_in_batch_step_matches_torch_on_each_back_end(device_client, given, kind, loss):
    assert_step_matches_torch(device_client, given, kind, loss, True, np.arange(len(given["head"].mean)) % 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "wasserstein", "expected_likelihood"])
def test_an_in_batch_step_with_shared_negatives_on_both_sides_matches_torch(client, kind, dtype):
    given = batch(50, (1, 40), (1, 33), dimension=9, dtype=dtype, relation=False)
    given["tail"] = Gaussian(given["tail"].mean, log_variance=np.log(given["tail"].spread[:, :1]))
    assert_step_matches_torch(client, given, kind, "bpr", True)


def test_an_in_batch_step_of_many_blocks_matches_torch(client):
    given = batch(1100, None, (1100, 2), dimension=2, relation=False)
    assert_step_matches_torch(client, given, "kl", "infonce", True, np.arange(1100) % 700)


@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "wasserstein"])
@pytest.mark.parametrize(("offset", "gap"), [(1e4, 0), (0, 1e3), (0, 1e7)])
def test_in_batch_gradients_keep_their_digits_when_the_means_are_far_from_zero_or_in_clusters(
    client, kind, offset, gap
):
    given = batch(64, None, None, relation=False)
    for side in ("head", "tail"):
        given[side].mean[...] += offset + gap * (np.arange(64) % 2)[:, None]
    assert_step_matches_torch(client, given, kind, "infonce", True, temperature=3.14)


def test_a_perfect_model_ranks_first_once_the_repeats_of_its_items_are_masked(client):
    ids = np.arange(200) % 50
    [table] = draw([(50,)], 64)
    items = Gaussian(table.mean[ids], table.spread[ids])
    for same in (ids, [f"item {each}" for each in ids]):
        assert client.train_step(items, None, items, in_batch=True, item_ids=same).metrics.hits[1] == 1
    unmasked = {ties: client.train_step(items, None, items, in_batch=True, ties=ties) for ties in TIES}
    assert [step.metrics.mean_rank for step in unmasked.values()] == [1, 4]


def test_torch_gets_the_in_batch_gradients_of_an_encoder_that_makes_both_sides(client):
    [rows] = draw([(6,)], 3)
    ours, theirs, ids = leaves(rows), leaves(rows), torch.tensor([0, 1, 2, 2, 3, 4])
    gausscore.torch.train_step(client, ours, None, ours, in_batch=True, item_ids=ids, loss="infonce").loss.backward()
    scores = similarity([Gaussian(theirs.mean[:, None], theirs.spread[:, None]), theirs], "kl")
    masked = scores.masked_fill((ids[:, None] == ids).fill_diagonal_(False), -torch.inf)
    torch.nn.functional.cross_entropy(masked, torch.arange(6)).backward()
    torch.testing.assert_close((ours.mean.grad, ours.spread.grad), (theirs.mean.grad, theirs.spread.grad))


def test_an_overflow_in_a_later_block_names_its_row_in_the_batch(client):
    given = batch(1100, None, None, dimension=1, relation=False)
    given["head"].mean[1099] = 1e30
    with pytest.raises(InvalidArgument, match=r"score\[1099, 0\] of head, tail overflows"):
        client.train_step(**given, in_batch=True)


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
        (batch(1, None, None) | {"in_batch": True}, "one row, so in_batch finds no negative"),
        (batch(3, None, (3, 1)) | {"item_ids": [1, 2, 3]}, "set in_batch"),
        (batch(3, None, None) | {"in_batch": True, "item_ids": [1, 2]}, r"it must be \(3,\) integers"),
        (batch(3, None, None) | {"in_batch": True, "item_ids": [0.5, 1, 2]}, "item_ids must be"),
    ],
)
def test_a_bad_batch_is_refused_with_its_place(client, given, message):
    with pytest.raises(InvalidArgument, match=message):
        client.train_step(**given)
