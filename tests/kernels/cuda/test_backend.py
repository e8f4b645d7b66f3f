"""What is particular to the CUDA back end: opening a device, its failures, and its fixed set of binaries."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from gausscore.errors import InvalidArgument
from gausscore_server.engine.kernel_check import check_kernels
from gausscore_server.index.screen.screen import build_screen
from gausscore_server.index.table import indexable
from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.devices import open_backend
from gausscore_server.kernels.interface import MEAN, VARIANCE, Queries, QueryRows, Recipe
from gausscore_server.ops.steps import complete

device = pytest.importorskip("gausscore_server.kernels.cuda.device")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def zero_queries(form, count, dimension, group):
    zeros = np.zeros((count, dimension), np.float32)
    return Queries(form, -1.0, zeros, zeros, zeros, np.zeros(count, np.float32), np.full(count, group))


def test_jobs_of_every_size_use_just_the_binaries_made_in_advance(monkeypatch):
    table, launched = open_backend("cuda").allocate(3000, 5), set()

    def record(_, kernel, form, tile, programs, *arguments):
        assert programs > 0
        assert {type(argument) for argument in arguments} <= {int, float, torch.Tensor}
        launched.add((kernel, form, tile))

    for kind in (device.Gpu, device.Interpreter):
        monkeypatch.setattr(kind, "fit", device.Gpu.fit)
        monkeypatch.setattr(kind, "launch", record)
    sizes = itertools.product([WEIGHTED, FRACTION, DISTANCE], [1, 3, 16, 33], [1, 16], [1, 16, 2999], [1, 16, 10_000])
    for form, count, group, rows, k in sizes:
        queries, ids = zero_queries(form, count, 5, group), np.arange(rows)
        table.open(queries).score_pairs(ids % count, ids)
        table.open(queries).score_all(ids)
        table.open(queries).count(range(1, rows + 1), queries.offset)
        table.open(queries).best(range(rows), k, np.full(count, keys.NONE))
        table.open(queries).count_each(range(rows), np.arange(count + 1), queries.offset)
    for form in (WEIGHTED, FRACTION, DISTANCE):
        for count in (1, 16, 33):
            rows = table.locate(np.arange(count))
            queries = QueryRows(Recipe(0, form, 0.0, 1.0, 0.0), np.ones((2, 2, 5), np.float32), rows, rows)
            table.score_pairs(queries, rows.rows, rows.rows)
        typical = zero_queries(form, 1, 5, 16)._replace(a=np.ones((1, 5), np.float32))  # only DISTANCE is then exact
        screen = complete(build_screen(table, typical))
        for count, rows in itertools.product([1, 16, 17, 100], [1, 2999]):
            queries = zero_queries(form, count, 5, 16)
            screen.open(table.open(queries)).count(range(1, rows + 1), queries.offset)
            screen.open(table.open(queries)).best(range(rows), 3, np.zeros(count, np.int64))
    assert launched == set(device.variants(80))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can stand in for another GPU")
def test_a_gpu_that_cannot_run_the_screen_passes_the_start_up_check_and_gets_none(monkeypatch):
    launched, launch = set(), device.Interpreter.launch
    monkeypatch.setattr(device.Interpreter, "capability", 75)
    monkeypatch.setattr(device.Interpreter, "launch", lambda *each: launched.add(each[1]) or launch(*each))
    monkeypatch.setattr("gausscore_server.engine.kernel_check.SIMILARITIES", ["wasserstein"])
    backend = open_backend("cuda")
    check_kernels(backend)
    assert launched <= {kernel for kernel, _, _ in device.variants(75)}
    assert not indexable(backend.allocate(20_000, 16)).index_needs


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(InvalidArgument, match="device is 'cuda:99', but the last GPU here is cuda:"):
        open_backend("cuda:99")


@pytest.mark.parametrize(
    ("setup", "complaint"), [("pass", "finds no CUDA GPU"), ("sys.modules['triton'] = None", "Triton is not installed")]
)
def test_a_machine_without_cuda_is_told_so(setup, complaint):
    code = f"import sys; {setup}; from gausscore_server.kernels.devices import open_backend; open_backend('cuda')"
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    last = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True).stderr
    assert "InvalidArgument: device is 'cuda'" in last
    assert complaint in last


@needs_gpu
def test_a_table_too_large_for_the_gpu_raises_memory_error_and_does_no_harm():
    backend = open_backend("cuda")
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"):
        backend.allocate(2**30, 4096)
    backend.check()


@needs_gpu
def test_offsets_reach_past_two_to_the_31_elements():
    backend, count, dimension = open_backend("cuda"), 2**24 + 2**20, 64
    if backend.memory()[1] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    table, last = backend.allocate(count, dimension), range(count - 1, count)
    table.write(MEAN, last, np.full((1, dimension), 2, np.float32))
    table.write(VARIANCE, np.array(last), np.ones((1, dimension), np.float32))
    queries = zero_queries(DISTANCE, 3, dimension, 16)
    assert table.open(queries).score_all(last).tolist() == [[-5 * dimension]] * 3
    assert (
        table.open(queries).count(range(count), np.full(3, -5 * dimension, np.float32)).tolist() == [[count - 1, 1]] * 3
    )
