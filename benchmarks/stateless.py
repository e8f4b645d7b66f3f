"""Calls on a caller's own tensors, against torch and PyKEEN in the caller's process."""

import numpy as np
import torch
from pykeen.nn.modules import KG2EInteraction
from torch.nn import functional

from benchmarks.measure import best_of, compare, heading, in_turns, row, verdict
from benchmarks.sink import sink
from gausscore import Gaussian
from gausscore_server.ops.losses import Objective, take_loss
from gausscore_server.ops.matrix import Matrix
from gausscore_server.ops.metrics import measure
from gausscore_server.ops.steps import complete
from tests.servers import Server

KS = [1, 3, 10]
RANDOM = np.random.default_rng(0)


def gaussians(*shape):
    return Gaussian(RANDOM.standard_normal(shape, np.float32) / 4, RANDOM.random(shape, np.float32) + np.float32(0.5))


def sorted_metrics(scores):
    """MRR by `argsort`, and Hits@k by `topk`, with the positive in column 0."""
    ranks = scores.argsort(1, descending=True).argmin(1) + 1
    found = scores.topk(max(KS)).indices == 0
    return [ranks.double().reciprocal().mean().item(), *(found[:, :k].any(1).double().mean().item() for k in KS)]


def eager_loss(scores, kind):
    if kind == "bpr":
        return -functional.logsigmoid(scores[:, :1] - scores[:, 1:]).mean()
    return functional.cross_entropy(scores / 0.1, torch.zeros(len(scores), dtype=torch.int64))


def pykeen_scores(*operands):
    return KG2EInteraction(similarity="kl")(*operands)


def metrics(client, scores):
    peer, expected = best_of(lambda: sorted_metrics(torch.from_numpy(scores)), 3)
    for where, work, target in (
        ("through gRPC", lambda: client.metrics(scores, ks=KS), 2),
        ("without the wire", lambda: complete(measure(Matrix(scores), KS, "realistic")), 10),
    ):
        ours, found = best_of(work)
        np.testing.assert_allclose([found.mrr, *found.hits.values()], expected, rtol=1e-6)
        compare(f"MRR and Hits of 8,192 × 1,001, {where}", ours, "`argsort` and `topk`", peer, target)


def similarity(client):
    operands = gaussians(8, 16, 1, 1, 128), gaussians(8, 1, 8, 1, 128), gaussians(8, 1, 1, 1024, 128)
    tensors = [(torch.from_numpy(each.mean), torch.from_numpy(each.variance)) for each in operands]

    def in_batches(size):
        batches = ([(m[at : at + size], v[at : at + size]) for m, v in tensors] for at in range(0, 8, size))
        return torch.cat([pykeen_scores(*batch) for batch in batches])

    peer, expected = min((best_of(lambda size=size: in_batches(size), 2) for size in (1, 8)), key=lambda run: run[0])
    ours, found = best_of(lambda: client.similarity(*operands, kind="kl"), 10)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    compare("KL of (8, 16, 1, 1) × (8, 1, 8, 1) × (8, 1, 1, 1024), d = 128, through gRPC", ours, "PyKEEN", peer, 10)


def loss(scores, kind, name):
    def eager():
        leaf = torch.from_numpy(scores).requires_grad_()
        (value := eager_loss(leaf, kind)).backward()
        return value.item(), leaf.grad

    peer, (value, gradient) = best_of(eager)
    ours, found = best_of(lambda: complete(take_loss(Matrix(scores), Objective(kind, 0.1), gradient=True)))
    np.testing.assert_allclose(found.mean, value, rtol=1e-5)
    np.testing.assert_allclose(found.gradient, gradient, rtol=1e-4, atol=1e-9)
    compare(f"{name} of 8,192 × 1,001 with its gradient, without the wire", ours, "eager torch", peer, 2)


def sending(client):
    scores = RANDOM.standard_normal((1 << 16, 1 << 10), np.float32)
    with sink() as send:
        peer, arrived = best_of(lambda: send(scores))
    ours, found = best_of(lambda: client.metrics(scores))
    assert arrived == scores.nbytes == 4 * (found.positives + found.negatives)
    rates = f"{256 / ours:,.0f} MiB/s", f"bare gRPC, {256 / peer:,.0f} MiB/s"
    row("Sending 256 MiB of scores, and ranking them", *rates, f"{peer / ours:.0%}", verdict("70%", peer / ours >= 0.7))


def train_step(client, rows, negatives, dimension, shared):
    operands = [gaussians(rows, dimension) for _ in range(3)] + [gaussians(1 if shared else rows, negatives, dimension)]

    def eager():
        leaves = [[torch.from_numpy(part).requires_grad_() for part in (each.mean, each.spread)] for each in operands]
        head, relation, tail = ([part[:, None] for part in each] for each in leaves[:3])
        value = eager_loss(torch.cat([pykeen_scores(head, relation, tails) for tails in (tail, leaves[3])], 1), "bpr")
        value.backward()
        return value.item(), leaves[3][1].grad

    peer, (value, gradient) = best_of(eager, 3)
    ours, step = best_of(lambda: client.train_step(*operands[:3], tail_negatives=operands[3]))
    np.testing.assert_allclose(step.loss, value, rtol=1e-4)
    np.testing.assert_allclose(
        step.gradients["tail_negatives"].spread, gradient, atol=1e-3 * gradient.abs().max().item()
    )
    work = f"{rows:,} triples, {negatives} {'shared' if shared else 'own'} negatives, d = {dimension}"
    compare(f"A training step of {work}, through gRPC", ours, "PyKEEN with autograd", peer)


def in_batch(client, rows, target):
    """The peer writes pair KL as one matrix product, and leaves its gradients to autograd."""
    query, item = gaussians(rows, 64), gaussians(rows, 64)
    ids = RANDOM.integers(10 * rows, size=rows)

    def product():
        leaves = [
            torch.from_numpy(part).requires_grad_() for each in (query, item) for part in (each.mean, each.spread)
        ]
        query_mean, query_variance, item_mean, item_variance = leaves
        left = torch.cat([query_mean.square() + query_variance, query_mean], 1)
        right = torch.cat([-0.5 / item_variance, item_mean / item_variance], 1)
        bias = -0.5 * (item_mean.square() / item_variance + item_variance.log()).sum(1)
        scores = torch.addmm(bias, left, right.T)  # the query's own terms change neither its softmax nor its ranks
        same = torch.from_numpy(ids)[:, None] == torch.from_numpy(ids)
        scores.masked_fill_(same.fill_diagonal_(False), -torch.inf)
        (value := functional.cross_entropy(scores, torch.arange(rows))).backward()
        ranks = (scores >= scores.diagonal()[:, None]).sum(1, dtype=torch.int32)
        return value.item(), ranks.double().reciprocal().mean().item(), item_variance.grad

    def served():
        return client.train_step(query, None, item, in_batch=True, item_ids=ids, loss="infonce")

    step, (value, mrr, gradient) = served(), product()
    np.testing.assert_allclose([step.loss, step.metrics.mrr], [value, mrr], rtol=1e-3)
    np.testing.assert_allclose(step.gradients["tail"].spread, gradient, atol=1e-3 * gradient.abs().max().item())
    ours, peer = in_turns([served, product], 5)
    work = f"In-batch InfoNCE of {rows:,} pairs with gradients and MRR, KL, d = 64, through gRPC"
    compare(work, ours, "a matrix product with autograd", peer, target)


def main():
    heading("Stateless calls")
    scores = RANDOM.permuted(np.tile(np.linspace(-3, 3, 1001, dtype=np.float32), (8192, 1)), axis=1)  # with no ties
    with Server() as server, server.client() as client:
        metrics(client, scores)
        similarity(client)
        loss(scores, "bpr", "BPR")
        loss(scores, "infonce", "InfoNCE")
        sending(client)
        train_step(client, 512, 4, 50, shared=False)
        train_step(client, 1024, 32, 100, shared=False)
        train_step(client, 4096, 64, 200, shared=True)
        in_batch(client, 1024, 0.7)
        in_batch(client, 4096, 1.5)


if __name__ == "__main__":
    main()
