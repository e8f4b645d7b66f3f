"""Model files and memory on three ranks."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from gausscore import Gaussian
from gausscore.errors import InvalidArgument, ResourceExhausted
from gausscore_server.kernels.devices import open_backend
from gausscore_server.models.file import load_model, save_model
from gausscore_server.models.model import Settings
from gausscore_server.ops.steps import complete
from tests.callers import eventually
from tests.graphs import Graph


@pytest.fixture
def ours(three):
    with three.client() as connected:
        yield connected


@contextlib.contextmanager
def fault(server, name):
    (switch := server.faults / name).touch()
    try:
        yield switch
    finally:
        switch.unlink()


def write_items(path, count, dimension):
    """A model in float16, with one variance a row. Returns its tensors and its version."""
    random = np.random.default_rng(0)
    tensors = {
        "entity_mean": random.random((count, dimension), np.float32).astype(np.float16),
        "entity_variance": random.uniform(0.1, 2, count).astype(np.float16),
    }
    return tensors, save_model(path, Settings("kl", True, 1.0, False), tensors).version


def test_each_rank_reads_a_third_of_a_file_and_frees_it_when_the_file_goes(three, ours):
    ranks, path = [psutil.Process(pid) for pid in three.pids().values()], three.folder / "large.safetensors"
    before = [rank.io_counters().read_chars for rank in ranks]
    tensors, version = write_items(path, 120_000, 256)
    eventually(lambda: version in [model.version for model in ours.models()])
    read = np.array([rank.io_counters().read_chars for rank in ranks]) - before
    assert read / path.stat().st_size == pytest.approx(1 / 3, rel=0.1)
    ids = np.arange(0, 120_000, 997)
    assert np.array_equal(ours.model("large").embeddings(entities=ids).mean, tensors["entity_mean"][ids])

    held, share = [rank.memory_info().rss for rank in ranks], ours.model("large").info().bytes / 3
    eventually(lambda: three.metric("gausscore_device_memory_bytes", state="used") == pytest.approx(sum(held), rel=0.1))
    path.unlink()
    eventually(lambda: all(was - rank.memory_info().rss > 0.9 * share for was, rank in zip(held, ranks, strict=True)))


@pytest.mark.parametrize(
    ("name", "values"),
    [("entity_mean", {3100: np.inf, 2100: np.nan}), ("entity_variance", {1500: 0}), ("entity_mean", {2100: 7})],
    ids=["the first of two ranks' bad rows", "a zero variance", "a changed value"],
)
def test_a_bad_file_is_refused_in_the_words_of_one_process(three, ours, tmp_path, name, values):
    tensors, _ = write_items(path := tmp_path / "bad.safetensors", 4000, 4)
    for row, value in values.items():
        tensors[name][row] = value
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(tensors, path, metadata)

    def allocate(builder):
        builder.tables = {"entities": open_backend("cpu").allocate(4000, 4)}

    with pytest.raises(InvalidArgument) as alone:
        complete(load_model(path, allocate))
    path.rename(three.folder / path.name)
    eventually(lambda: ours.models().problems.get("bad") == str(alone.value))
    ours.delete_model("bad")


def test_a_rank_out_of_memory_fails_that_call_or_load_alone(three, ours):
    graph = Graph.random(entities=4000)
    model, triples = graph.put(ours, "kept"), graph.triples(5)
    expected = model.evaluate(triples).both.ranks
    with fault(three, "memory-2"):
        with pytest.raises(ResourceExhausted, match=r"^cpu ran out of memory for this model$"):
            Graph.random(1, entities=4000).put(ours, "kept")
        with pytest.raises(ResourceExhausted, match=r"^the device ran out of memory for this call$"):
            model.evaluate(triples)
    assert np.array_equal(model.evaluate(triples).both.ranks, expected)


def test_a_model_too_large_for_all_ranks_is_refused_before_it_is_sent(three, ours):
    free = three.metric("gausscore_device_memory_bytes", state="free")
    assert free <= psutil.virtual_memory().total  # ranks on one machine count its memory once
    ones = np.broadcast_to(np.float32(1), (int(2 * free) // (8 * 4096), 4096))
    with pytest.raises(ResourceExhausted, match=r"the model's tables would take [\d,]+ bytes, and cpu has [\d,]+ free"):
        ours.put_model("huge", entities=Gaussian(ones, ones), similarity="kl")


def test_scans_go_on_while_a_rank_is_busy_with_a_load(three, ours):
    graph = Graph.random(entities=4000)
    model = graph.put(ours, "busy")
    with ThreadPoolExecutor() as pool, fault(three, "hold-1") as switch:
        loading = pool.submit(graph.put, ours, "later")
        eventually(switch.with_suffix(".held").exists)
        best = model.top_k(heads=[1500], relations=[0], k=3)
        assert not loading.done()
    graph.check(best.scores[0], 1500, 0, best.ids[0])
    assert loading.result().version == model.version


def test_a_slow_rank_holds_up_neither_the_event_loop_nor_a_scrape(three, ours):
    graph = Graph.random(entities=4000)
    model = graph.put(ours, "slow")
    with ThreadPoolExecutor() as pool, fault(three, "hold-2") as switch:
        evaluation = pool.submit(model.evaluate, graph.triples(5))
        eventually(switch.with_suffix(".held").exists)
        rows = pool.submit(model.embeddings, entities=[1500])
        eventually(lambda: three.metric("gausscore_calls_in_progress") == 2)
        assert model.info().entities == 4000
    assert np.array_equal(rows.result().mean[0], graph.entities.mean[1500])
    assert len(evaluation.result().both.ranks) == 10


def test_a_lone_query_takes_one_exchange_to_gather_and_one_to_scan(three, ours):
    model = Graph.random(entities=4000).put(ours, "counted")
    names = ("collectives", "transfers", "sent_bytes", "received_bytes")

    def traffic():
        return np.array([three.metric(f"gausscore_shard_{name}_total", channel="scans") for name in names])

    before = traffic()
    model.top_k(heads=[1500], relations=[0], k=10)
    assert (traffic() - before).tolist() == [4, 0, 2 * 2 * 8192, 2 * 2 * 8192]
