"""The WN18RR graph and the model trained on it, for gausscore and for PyKEEN."""

from functools import cache

import numpy as np
from safetensors.numpy import load_file

from benchmarks.measure import WN18RR
from gausscore import Gaussian


@cache
def labels(name):
    return (WN18RR / f"{name}.txt").read_text().split()


def labelled(split):
    return [line.split() for line in (WN18RR / f"{split}.txt").read_text().splitlines()]


@cache
def triples(split):
    """(n, 3) ids."""
    entity, relation = ({label: i for i, label in enumerate(labels(name))} for name in ("entities", "relations"))
    return np.array([(entity[h], relation[r], entity[t]) for h, r, t in labelled(split)])


@cache
def tables():
    return {name: table.astype(np.float32) for name, table in load_file(WN18RR / "tables.safetensors").items()}


def gaussians(noun):
    return Gaussian(tables()[f"{noun}_mean"], tables()[f"{noun}_variance"])


def put(client, name="wn18rr", **more):
    return client.put_model(
        name, entities=gaussians("entity"), relations=gaussians("relation"), similarity="kl", **more
    )


def pykeen_model():
    from benchmarks.peers import kg2e

    return kg2e(gaussians("entity"), gaussians("relation"))
