"""Trained models for the screen, whose gain depends on the data: a random table would flatter it."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

import gausscore.torch
import gausscore_server
from benchmarks.measure import WN18RR
from examples.train_kg2e import Table, main, save, smooth_noise
from gausscore import Gaussian

CACHE = Path(__file__).parent / ".trained"
GROUPS, RELATIONS, EPOCHS, BATCH, NEGATIVES = 2000, 20, 2, 4096, 16


def graph(entities, count):
    """Entities fall into groups. A relation leads from each group to another, mostly to its popular members."""
    random = np.random.default_rng(0)
    heads, relations = random.integers([entities, RELATIONS], size=(count, 2)).T
    groups = random.integers(GROUPS, size=(RELATIONS, GROUPS))[relations, heads % GROUPS]
    members = (random.random(count) ** 3 * (entities // GROUPS)).astype(int)
    return np.stack([heads, relations, members * GROUPS + groups], axis=1)


def train(similarity, count, dimension, triples):
    torch.manual_seed(0)
    entities = Table(smooth_noise(triples, count, dimension), 0.3 * torch.randn(count, dimension) - 0.7)
    relations = Table(*torch.zeros(2, RELATIONS, dimension))
    optimizer = torch.optim.SparseAdam([{"params": entities.weight}, {"params": relations.weight, "lr": 0.02}], lr=0.2)
    with gausscore_server.embedded() as client:
        for batch in torch.cat([triples[torch.randperm(len(triples))] for _ in range(EPOCHS)]).split(BATCH):
            parts = entities(batch[:, 0]), relations(batch[:, 1]), entities(batch[:, 2])
            wrong = entities(torch.randint(count, (1, NEGATIVES)))
            optimizer.zero_grad()
            gausscore.torch.train_step(
                client, *parts, tail_negatives=wrong, kind=similarity, loss="infonce"
            ).loss.backward()
            optimizer.step()
    return {"entity": entities(), "relation": relations()}


def _cached(name, make):
    """The entities and relations that `make` saves, once, to the path that it is given."""
    path = CACHE / f"{name}.safetensors"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        with contextlib.redirect_stdout(sys.stderr):
            make(path)
    tables = load_file(path)
    return [Gaussian(tables[f"{noun}_mean"], tables[f"{noun}_variance"]) for noun in ("entity", "relation")]


def synthetic(similarity, count, dimension, device="cpu"):
    """A model trained on a made-up graph, and some of its training triples."""
    triples, name = graph(count, 2 * count), f"{similarity}-{count}-{dimension}"

    def make(path):
        with torch.device(device):
            save(train(similarity, count, dimension, torch.as_tensor(triples)), path)

    return *_cached(name, make), triples[:1024]


def by_the_example(similarity, epochs):
    """The entities and relations that examples/train_kg2e.py trains on WN18RR."""
    options = [str(WN18RR), "--similarity", similarity, "--epochs", str(epochs), "--save"]
    return _cached(f"wn18rr-{similarity}", lambda path: main([*options, str(path)]))


def enlarged(entities, relations, triples, copies):
    """A model with each entity repeated, the copies' means moved by a third of their usual size."""
    mean, variance = (np.tile(part, (copies, 1)) for part in (entities.mean, entities.variance))
    added = mean[len(entities.mean) :]
    added += np.random.default_rng(0).standard_normal(added.shape, np.float32) * entities.mean.std() / 3
    return Gaussian(mean, variance), relations, triples
