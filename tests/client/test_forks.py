"""The client in threads, forked and spawned processes, and the ranks of a distributed job."""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import gausscore
import gausscore_server
from tests.client.distributed import TRIPLES
from tests.client.forking import FORKS, mine
from tests.graphs import Graph
from tests.operating import contents

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")
ROOT = Path(__file__).parents[2]


def start(*arguments):
    """Python, without any settings of gRPC."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("place", ["remote", "embedded"])
def test_children_forked_amid_calls_work_and_leave_the_parent_undisturbed(server, place):
    output, errors = start("-m", "tests.client.forking", *([server.target] if place == "remote" else [])).communicate()
    assert errors == ""
    seen = json.loads(output)
    assert (seen["statuses"], seen["failures"], seen["served"]) == ([0] * FORKS, [], True)
    assert seen["asyncio"] == [0, "FailedPrecondition" if place == "embedded" else ""]
    if place == "embedded":
        assert not Path(seen["target"].removeprefix("unix:")).parent.exists()


@pytest.mark.parametrize(("place", "method"), [("remote", "fork"), ("embedded", "fork"), ("embedded", "spawn")])
def test_dataloader_workers_mine_negatives_while_a_validation_is_in_flight(server, place, method):
    graph = Graph.random(entities=30, known=40)
    triples = graph.triples(8)
    with (
        server.client() if place == "remote" else gausscore_server.embedded(device="cpu") as client,
        gausscore.Validator(client, triples, known=graph.known, similarity="kl") as validator,
    ):
        first = validator.submit(graph.entities, graph.relations)
        expected = [validator.hard_negatives(batch).ids for batch in triples.reshape(4, 2, 3)]
        again = [validator.submit(graph.entities, graph.relations) for _ in range(4)]
        loader = torch.utils.data.DataLoader(
            triples,
            batch_size=2,
            collate_fn=functools.partial(mine, validator.model),
            num_workers=2 if method == "fork" else 1,
            multiprocessing_context=method,
            timeout=120,
        )
        np.testing.assert_array_equal([best.ids for best in loader], expected)
        assert {report.result().version for report in again} == {first.result().version}


def test_threads_share_a_client_from_its_first_call(server):
    graph = Graph.random(entities=30)
    with server.client() as client, ThreadPoolExecutor(8) as pool:

        def work(number):
            triples = graph.triples(5, number).T
            graph.check(graph.put(client, f"threads {number}", temporary=True).score(*triples), *triples)
            client.delete_model(f"threads {number}")
            return number

        assert list(pool.map(work, range(16))) == list(range(16))


def test_ranks_validate_a_share_each_and_their_metrics_add_up(server, client, tmp_path):
    ranks = [start("-m", "tests.client.distributed", server.target, tmp_path / "store", rank) for rank in range(2)]
    whole = client.put_model("ranks", **contents(), temporary=True).evaluate(TRIPLES).both
    for rank in ranks:
        output, errors = rank.communicate()
        assert rank.returncode == 0, errors
        assert json.loads(output.splitlines()[-1]) == pytest.approx([whole.mrr, whole.mean_rank, 2])
