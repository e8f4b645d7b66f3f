"""Calls on a caller's own tensors reserve what they allocate, and hold no more than the job needs."""

import math
import tracemalloc

import numpy as np
import pytest

from gausscore import Gaussian, InvalidArgument
from gausscore_server import embedded
from tests.torch_oracle import draw, gradients_of, scores_of

MB = 1_000_000


def ones(*shape, dtype=np.uint8):
    return np.broadcast_to(np.ones((), dtype), shape)


def points(*shape, dtype=np.float32):
    return Gaussian(ones(*shape, dtype=dtype), 1.0)


@pytest.fixture(scope="module")
def small():
    """A client of a server in this process, whose calls may hold 40 MB."""
    with embedded(device="cpu", max_queue_bytes=40 * MB) as client:
        yield client


@pytest.mark.parametrize(
    "ask",
    [
        lambda client: client.pair_similarity(points(100), points(100_000, 100, dtype=np.uint8)),
        lambda client: client.pair_similarity(points(100), points(45_000, 100)),
        lambda client: client.pair_similarity_gradients(points(100), points(60_000, 100), ones(60_000)),
        lambda client: client.loss(ones(1, 5 * MB)),
        lambda client: client.metrics(ones(1, 8 * MB)),
        lambda client: client.train_step(points(64, 1), None, points(64, 1), tail_negatives=points(1, 100_000, 1)),
    ],
    ids=["widened means", "staged table", "gradients", "long row's loss", "long row's metrics", "block of scores"],
)
def test_a_request_that_fits_is_refused_if_its_temporary_arrays_do_not(small, ask):
    with pytest.raises(InvalidArgument, match="--max-queue-bytes"):
        ask(small)


def test_an_in_batch_step_holds_no_matrix_of_all_its_scores(small):
    tracemalloc.start()
    try:
        step = small.train_step(points(3500, 2), None, points(3500, 2), in_batch=True, loss="infonce")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert step.loss == pytest.approx(math.log(3500))
    assert peak < 40 * MB < 4 * 3500**2


@pytest.mark.parametrize(("queries", "items", "dimension"), [(2, 270_000, 1), (270_000, 2, 1), (3, 2, 262_144)])
def test_scores_and_gradients_are_right_across_tiles(client, queries, items, dimension):
    operands, weights = draw([(queries, 1), (1, items)], dimension), np.full((queries, items), 1, np.float32)
    np.testing.assert_allclose(client.pair_similarity(*operands), scores_of(operands, "kl"), rtol=1e-4, atol=1e-5)
    found = client.pair_similarity_gradients(*operands, weights)["query"].mean
    np.testing.assert_allclose(found, gradients_of(operands, "kl", weights)[0][0], rtol=1e-3, atol=1e-4)


def test_work_that_cannot_be_split_between_slices_has_a_limit(client):
    with pytest.raises(InvalidArgument, match="query has 262,145 dimensions; the limit is 262,144"):
        client.pair_similarity(points(262_145), points(262_145))
    with pytest.raises(InvalidArgument, match="each row has 2,097,153 negatives; the limit is 2,097,152"):
        client.train_step(points(1, 1), None, points(1, 1), tail_negatives=points(1, 2**21 + 1, 1, dtype=np.uint8))
