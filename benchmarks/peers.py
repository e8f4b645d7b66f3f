"""The peers, each given the same numbers as gausscore."""

import os

import torch
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import KG2E
from pykeen.triples import KGInfo
from torch.nn.functional import pad

from benchmarks.measure import best_of

EVALUATOR_BATCHES = {"cpu": (1, 2, 4), "cuda": (4, 16, 64, 256)}
SCORING_BATCHES = {"cpu": (1024, 2048, 4096, 8192, 16_384), "cuda": (1 << 16, 1 << 18, 1 << 20)}


def place(device):
    """Where a peer of this device runs. Beside Triton's interpreter, that is the CPU."""
    return device if torch.cuda.is_available() else "cpu"


def kg2e(entities, relations):
    """PyKEEN's KG2E with the exact KL similarity and these tables."""
    info = KGInfo(len(entities.mean), len(relations.mean), create_inverse_triples=False)
    model = KG2E(triples_factory=info, embedding_dim=entities.mean.shape[1], random_seed=0)
    for representations, gaussians in (
        (model.entity_representations, entities),
        (model.relation_representations, relations),
    ):
        for representation, values in zip(representations, (gaussians.mean, gaussians.variance), strict=True):
            representation._embeddings.weight.data = torch.as_tensor(values).clone()
    return model.eval()


def _best_batch(work, pilot, batches):
    return min(batches, key=lambda batch: best_of(lambda: work(pilot, batch), 2, warm=False)[0])


def _at_best_batch(work, triples, batches, pilot):
    """The batch size at which `work` is fastest on the first `pilot` triples; and its seconds and result on all."""
    batch = _best_batch(work, triples[:pilot], batches)
    return batch, *best_of(lambda: work(triples, batch), 1, warm=False)


def pykeen_evaluation(model, triples, known):
    """The seconds that PyKEEN's evaluator takes at its best batch size, and its MRR."""

    def evaluate(some, batch):
        options = {"batch_size": batch, "additional_filter_triples": known, "use_tqdm": False}
        return RankBasedEvaluator().evaluate(model, some, **options)

    batches = EVALUATOR_BATCHES[model.device.type]
    batch, seconds, results = _at_best_batch(evaluate, triples, batches, pilot=12 * max(batches))
    return seconds, results.get_metric("mrr"), f"PyKEEN at batch size {batch}"


def _operands(scan):
    """A scan's queries and table on its device, with the parts of the divergence that no candidate changes left out."""
    mean, variance, shift, spread = (
        torch.as_tensor(part, device=place(scan.device))
        for each in (scan.entities, scan.relations)
        for part in (each.mean, each.variance)
    )
    heads, relations, tails = torch.as_tensor(scan.triples, device=place(scan.device)).T
    a = variance[heads] if scan.similarity == "kl" else variance[heads] + spread[relations]
    return mean[heads] - shift[relations], a, 1 / spread[relations], mean, variance, tails


def _divergence(similarity, m, a, w, t, b):
    """For torch tensors and for PyKeOps's lazy ones."""
    x, v = m - t, a + b
    return (w * (x * x + b) - v.log() if similarity == "kl" else x * x / v + v.log()).sum(-1)


def _compiled(scan, reduce):
    def work(m, a, w, t, b, tails):
        divergences = _divergence(scan.similarity, m[:, None], a[:, None], w[:, None], t, b)
        return reduce(divergences, divergences.gather(1, tails[:, None]))

    operands, compiled = _operands(scan), torch.compile(work, dynamic=False)
    return lambda: compiled(*operands).cpu().numpy()


def compiled_ranks(scan):
    return _compiled(scan, lambda divergences, targets: (divergences < targets).sum(1))


def compiled_top_10(scan):
    return _compiled(scan, lambda divergences, _: divergences.topk(10, largest=False).indices)


def keops_ranks(scan):
    os.environ["KEOPS_VERBOSE"] = os.environ["PYKEOPS_VERBOSE"] = "0"
    from pykeops.torch import LazyTensor

    m, a, w, t, b, tails = _operands(scan)

    def work():
        targets = _divergence(scan.similarity, m, a, w, t[tails], b[tails])
        lazy = [LazyTensor(each[:, None]) for each in (m, a, w)] + [LazyTensor(each[None]) for each in (t, b)]
        return (
            (LazyTensor(targets[:, None, None]) - _divergence(scan.similarity, *lazy))
            .step()
            .sum(1)
            .cpu()
            .numpy()
            .ravel()
        )

    return work


def pykeen_ranks(scan):
    """The seconds that PyKEEN takes at its best batch size, and its counts."""
    model = kg2e(scan.entities, scan.relations).to(place(scan.device))
    triples = torch.as_tensor(scan.triples, device=place(scan.device))

    @torch.inference_mode()
    def count(some):
        scores = model.score_t(some[:, :2])
        return (scores > scores.gather(1, some[:, 2:])).sum(1)

    def ranks(some, batch):
        return torch.cat([count(each) for each in some.split(batch)]).cpu().numpy()

    return _at_best_batch(ranks, triples, (1, 4, 16), pilot=16)[1:]


def pykeen_scores(model, triples):
    """A function that gives PyKEEN's scores of (n, 3) ids, at the batch size that is best for it."""

    @torch.inference_mode()
    def score(some, batch):
        sent = torch.as_tensor(some, device=model.device)
        return torch.cat([model.score_hrt(each) for each in sent.split(batch)]).cpu().numpy().ravel()

    batches = SCORING_BATCHES[model.device.type]
    batch = _best_batch(score, triples[: 4 * max(batches)], batches)
    return lambda: score(triples, batch)


def product_top_10(items, queries, device):
    """A function that gives each query's 10 highest inner products' ids, in TF32 on a GPU, at the best batch size."""
    torch.backends.cuda.matmul.allow_tf32 = True
    padding = (0, -items.shape[1] % 8)  # tensor cores read aligned rows fastest
    table = pad(torch.as_tensor(items, device=place(device)), padding)

    def search(some, batch):
        sent = pad(torch.as_tensor(some, device=table.device), padding)
        return torch.cat([(each @ table.T).topk(10).indices for each in sent.split(batch)]).cpu().numpy()

    batch = _best_batch(search, queries, (64, 256, 1024))
    return lambda: search(queries, batch)
