"""Durable updates, folds and rollback on three ranks."""

import numpy as np

from tests.callers import eventually
from tests.copies import Copy
from tests.folders import file_version
from tests.graphs import Graph


def test_a_sharded_server_loads_a_kept_version_with_its_updates_and_folds_them(three):
    random, plain = np.random.default_rng(0), Copy(Graph.random(entities=3000, known=200, labelled=True))
    with three.client() as client:
        model = plain.put(client, "journalled")
        for _ in range(5):
            model = model.update(**plain.change(random))
        client.delete_model("journalled")
        assert client.rollback("journalled").version == model.version
        plain.check(model)
        plain.check_answers(model)
        eventually(lambda: file_version(three.folder / "journalled.safetensors") == model.version)
        client.delete_model("journalled")
