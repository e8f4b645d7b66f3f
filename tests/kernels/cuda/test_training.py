"""What is particular to training on CUDA: its tiles, blocks, slices and memory, and the check of a new GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gausscore.errors import FailedPrecondition
from gausscore_server.kernels.arithmetic import KL
from gausscore_server.kernels.scan import Pace
from gausscore_server.kernels.trainable import batch_bytes
from gausscore_server.ops.steps import complete
from tests.kernels.backends import opened
from tests.kernels.test_trainable import OPTIMISER, assert_steps_are_right, batch, load, objective, read, tables

launches = pytest.importorskip("gausscore_server.kernels.cuda.training.launches")
parameters = pytest.importorskip("gausscore_server.kernels.cuda.training.parameters")
check = pytest.importorskip("gausscore_server.kernels.cuda.training.check")


@pytest.fixture
def backend():
    return opened("cuda")


def test_a_step_with_the_tiles_of_a_gpu_is_right(backend, monkeypatch):
    monkeypatch.setattr(launches, "TILES", launches.GPU_TILES)
    assert_steps_are_right(backend, (7, 5, 6, 1, 5, 5), "kl", "infonce", steps=[(16, 0.1)])


@pytest.mark.parametrize(("similarity", "loss"), [("kl", "bpr"), ("expected_likelihood", "infonce")])
def test_a_step_over_several_blocks_of_negatives_is_right(backend, monkeypatch, similarity, loss):
    monkeypatch.setattr(launches, "_QUERY_SCORES", launches.TILES.score_shared.rows)
    monkeypatch.setattr(launches, "_SHARED_SCORES", 0)
    assert_steps_are_right(backend, (90, 3, 5, 2, 135, 5), similarity, loss, steps=[(4, 0.0)])


def test_slices_and_an_abandoned_step_change_no_bit(backend, monkeypatch):
    random, results = np.random.default_rng(0), []
    values = tables(random, 30, 3)
    queries, abandoned = batch(random, 30, 4, 1, 6, 2), batch(random, 30, 4, 1, 6, 2)
    for sliced in (False, True):
        model = load(backend, values)
        if sliced:
            monkeypatch.setattr(parameters, "_FEWEST_PROGRAMS", 1)
            monkeypatch.setattr(model._device, "slice_terms", 1)
            next(model.differentiate(abandoned, objective(), Pace()))
        totals = complete(model.differentiate(queries, objective()))
        complete(model.update(OPTIMISER))
        results.append((totals, [np.stack(table).tobytes() for table in read(model, values).values()]))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    "shape", [(64, 2048, 1, 512, 128), (64, 2048, 0, 200_000, 2048), (1, 64, 5000, 0, 64), (4093, 1, 0, 3000, 1)]
)
def test_a_step_stays_within_the_memory_that_it_reserves(shape):
    d, *sizes = shape
    queries = batch(np.random.default_rng(0), 10, *sizes)
    plan = launches.Plan(torch.empty((-(-d // 4), 15, 2, 4)), d, queries)
    held = [*vars(plan).values(), plan._listed.values, plan._blocks[0].values]
    arrays = {each.untyped_storage().data_ptr(): each for each in held if torch.is_tensor(each)}
    arrays.pop(plan._cells.data_ptr()), arrays.pop(plan._staged.data_ptr())
    sorting = 32 * len(plan._rows)  # the sorted rows and their uses, the unsorted uses, and a spare copy of both
    taken = sum(each.untyped_storage().nbytes() for each in arrays.values()) + sorting
    assert taken <= batch_bytes(len(queries.anchors), queries.listed.size, queries.shared.size, d)


def test_the_check_of_a_gpu_refuses_a_slightly_wrong_step(backend, monkeypatch):
    for name, value in {"_DIMENSION": 3, "_QUERIES": 6, "_SHARING": 6}.items():
        monkeypatch.setattr(check, name, value)
    case = KL, False, 16, 5
    check.check_step(backend.parameters, "cuda:0", case)

    by_negatives = launches.Plan._by_negatives
    monkeypatch.setattr(launches.Plan, "_by_negatives", lambda plan, *given: zeroed(plan, by_negatives(plan, *given)))
    with pytest.raises(FailedPrecondition, match="different results on cuda:0 and on the CPU"):
        check.check_step(backend.parameters, "cuda:0", case)


def zeroed(plan, launch):
    """The launch with weights of zero, as if its kernel forgot the shared negatives."""
    plan._blocks[0].values.zero_()
    return launch


@pytest.mark.parametrize("capability", [75, 90], ids="sm_{}".format)
def test_the_kernels_compile_without_atomics_or_spills_in_their_loops(capability):
    command = [sys.executable, Path(__file__).with_name("disassemble_training.py"), str(capability)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    binaries = [json.loads(line) for line in printed.splitlines()]
    assert len(binaries) == len(launches.VARIANTS)
    for binary in binaries:
        assert not binary["atomics"], binary
        assert not {"LDL", "STL", "LDS", "STS", "BAR"} & set(binary["loop_operations"]), binary
        assert binary["stack_bytes"] <= 64, binary


def test_a_cuda_server_trains_the_model_that_a_cpu_server_trains(client, cuda_client):
    triples, outcomes = np.random.default_rng(0).integers(0, [9, 2, 9], (12, 3)), []
    for each in (client, cuda_client):
        with each.trainer(triples, dimension=4, batch=6, negatives=4, learning_rate=0.01, seed=1) as trainer:
            outcomes.append((trainer.epoch().loss, *trainer.snapshot().score(triples)))
    np.testing.assert_allclose(*outcomes, rtol=1e-3, atol=1e-3)
