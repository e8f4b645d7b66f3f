"""Trained models for the screen, whose gain depends on the data: a random table would flatter it."""

import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import gausscore_server
from benchmarks import wn18rr
from gausscore import Gaussian

CACHE = Path(__file__).parent / ".trained"
GROUPS, RELATIONS = 2000, 20


def graph(entities, count):
    """Entities fall into groups. A relation leads from each group to another, mostly to its popular members."""
    random = np.random.default_rng(0)
    heads, relations = random.integers([entities, RELATIONS], size=(count, 2)).T
    groups = random.integers(GROUPS, size=(RELATIONS, GROUPS))[relations, heads % GROUPS]
    members = (random.random(count) ** 3 * (entities // GROUPS)).astype(int)
    return np.stack([heads, relations, members * GROUPS + groups], axis=1)


def _cached(name, triples, count, device, **settings):
    """The entities and relations of a model with `count` entities. It is trained once, and then read from its file."""
    if not (path := CACHE / f"{name}.safetensors").exists():
        CACHE.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=CACHE) as folder,
            gausscore_server.embedded(folder, device=device) as client,
        ):
            labels = list(map(str, range(count)))  # so that an entity in no triple has a row too
            with client.trainer(triples, entity_labels=labels, inverse_relations=False, **settings) as trainer:
                for _ in range(trainer.settings.epochs):
                    trainer.epoch()
                trainer.publish(name)
            Path(folder, path.name).rename(path)
    tables = load_file(path)
    return [Gaussian(tables[f"{noun}_mean"], tables[f"{noun}_variance"]) for noun in ("entity", "relation")]


def synthetic(similarity, count, dimension, device="cpu"):
    """A model trained on a made-up graph, and some of its training triples."""
    settings = {"similarity": similarity, "dimension": dimension, "epochs": 2, "learning_rate": 0.2, "negatives": 128}
    triples = graph(count, 2 * count)
    return *_cached(f"made-up-{similarity}-{count}-{dimension}", triples, count, device, **settings), triples[:1024]


def on_wn18rr(similarity):
    """The entities and relations that the trainer's defaults give on WN18RR, without inverse relations."""
    count = len(wn18rr.labels("entities"))
    return _cached(f"wn18rr-defaults-{similarity}", wn18rr.triples("train"), count, "cpu", similarity=similarity)


def enlarged(entities, relations, triples, copies):
    """A model with each entity repeated, the copies' means moved by a third of their usual size."""
    mean, variance = (np.tile(part, (copies, 1)) for part in (entities.mean, entities.variance))
    added = mean[len(entities.mean) :]
    added += np.random.default_rng(0).standard_normal(added.shape, np.float32) * entities.mean.std() / 3
    return Gaussian(mean, variance), relations, triples
