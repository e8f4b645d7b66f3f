"""Train KG2E in plain PyTorch, with gausscore for the loss, the hard negatives and the validation.

python examples/train_kg2e.py FOLDER

FOLDER has train.txt, valid.txt and test.txt, each with a head, a relation and a tail on every line, between tabs.
"""

import argparse
import csv
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import gausscore
import gausscore.torch
import gausscore_server
from gausscore import Gaussian

SHARED_NEGATIVES = 32  # random entities that a whole batch is ranked against, on each side
MINED_TRIPLES, HARD_NEGATIVES = 16, 8  # mining scans every entity, so only a batch's first triples get it
TEMPERATURE = 2.0


def read_graph(folder):
    """The sorted labels of entities and of relations, and each split as (n, 3) ids."""
    splits = {}
    for name in ("train", "valid", "test"):
        with (folder / f"{name}.txt").open(encoding="utf-8-sig", newline="") as file:
            splits[name] = np.array([row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row])
    labels = np.concatenate(list(splits.values()))
    entities, relations = np.unique(labels[:, ::2]), np.unique(labels[:, 1])
    for name, rows in splits.items():
        columns = map(np.searchsorted, (entities, relations, entities), rows.T)
        splits[name] = torch.from_numpy(np.stack(list(columns), axis=1))
    return entities, relations, splits


class Table(torch.nn.Embedding):
    """Gaussians whose gradients are sparse, so that a step costs only the rows that it uses."""

    def __init__(self, mean, log_variance):
        super().__init__(len(mean), 2 * mean.shape[1], sparse=True, _weight=torch.cat([mean, log_variance], dim=1))

    def forward(self, ids=None):
        mean, log_variance = (self.weight if ids is None else super().forward(ids)).chunk(2, dim=-1)
        return Gaussian(mean, log_variance=log_variance)


def smooth_noise(triples, count, dimension):
    """Random means, averaged along the graph's edges so that neighbours start out close."""
    ends = torch.cat([triples[:, ::2], triples[:, ::2].flip(1)]).T
    means = torch.randn(count, dimension)
    for _ in range(8):
        means = torch.nn.functional.normalize(means.index_add(0, ends[0], means[ends[1]]))
    return means * dimension**0.5


def train(client, options):
    entity_labels, relation_labels, splits = read_graph(options.folder)
    count, dimension = len(entity_labels), options.dimension
    entities = Table(smooth_noise(splits["train"], count, dimension), 0.3 * torch.randn(count, dimension) - 0.7)
    relations = Table(*torch.zeros(2, len(relation_labels), dimension))
    optimizer = torch.optim.SparseAdam([{"params": entities.weight}, {"params": relations.weight, "lr": 0.02}], lr=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, options.epochs)

    def loss(batch, **negatives):
        parts = entities(batch[:, 0]), relations(batch[:, 1]), entities(batch[:, 2])
        negatives = {side: entities(ids) for side, ids in negatives.items()}
        return gausscore.torch.train_step(
            client, *parts, **negatives, kind=options.similarity, loss="infonce", temperature=TEMPERATURE
        ).loss

    def hard_loss(batch):
        found = validator.hard_negatives(batch, side="tail", k=HARD_NEGATIVES).ids
        shortest = min(map(len, found))  # in a small graph, a query may have few wrong answers
        return loss(batch, tail_negatives=torch.tensor(np.stack([ids[:shortest] for ids in found]))) if shortest else 0

    def show(epoch, report):
        print(f"epoch {epoch}: validation MRR {report.result().both.mrr:.3f}", flush=True)

    validator = gausscore.Validator(client, splits["valid"], known=splits["train"], similarity=options.similarity)
    with validator:
        for epoch in range(1, options.epochs + 1):
            for batch in splits["train"][torch.randperm(len(splits["train"]))].split(options.batch):
                heads, tails = torch.randint(count, (2, 1, SHARED_NEGATIVES))
                total = loss(batch, head_negatives=heads, tail_negatives=tails)
                # Under a symmetric relation, the likeliest wrong answer is the query's own entity.
                total += loss(batch, head_negatives=batch[:, 2:], tail_negatives=batch[:, :1])
                if epoch > 1:
                    total += hard_loss(batch[:MINED_TRIPLES]) * MINED_TRIPLES / options.batch
                optimizer.zero_grad()
                total.backward()
                optimizer.step()
            schedule.step()
            report = validator.submit(entities(), relations())  # returns once the weights are copied
            report.add_done_callback(partial(show, epoch))
        report.result()
        test = validator.model.evaluate(splits["test"], known=splits["valid"]).both
    print(f"test MRR {test.mrr:.3f}, Hits@1 {test.hits[1]:.3f}, Hits@10 {test.hits[10]:.3f}")
    return {"entity": entities(), "relation": relations()}


def save(tables, path):
    """The tables as `gausscore import tables` reads them, with rows in the order of the sorted labels."""
    parts = {f"{noun}_{part}": getattr(tables[noun], part) for noun in tables for part in ("mean", "variance")}
    save_file({name: part.detach().contiguous() for name, part in parts.items()}, path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--server", metavar="HOST:PORT", help="without it, a server runs in this process")
    parser.add_argument("--similarity", choices=["kl", "expected_likelihood"], default="kl")
    parser.add_argument("--dimension", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--save", type=Path, metavar="FILE.safetensors", help="where to write the trained tables")
    options = parser.parse_args(arguments)
    if min(options.dimension, options.epochs, options.batch) < 1:
        parser.error("--dimension, --epochs and --batch must be 1 or more")
    torch.manual_seed(0)
    with gausscore.Client(options.server) if options.server else gausscore_server.embedded() as client:
        tables = train(client, options)
    if options.save:
        save(tables, options.save)


if __name__ == "__main__":
    main()
