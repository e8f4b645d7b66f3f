"""`gausscore bench` and its load loops. The assertions are counts and lower bounds, which a slow machine keeps."""

import asyncio
import time

import numpy as np
import pytest

from gausscore import Gaussian, ResourceExhausted
from gausscore_server.cli.load import Load, closed_loop, fixed_rate
from tests.commands import gausscore


def test_a_closed_loop_keeps_its_callers_busy_and_counts_each_outcome():
    numbers, waiting, most = [], set(), 0

    async def call(number):
        nonlocal most
        numbers.append(number)
        waiting.add(number)
        await asyncio.sleep(0)
        most = max(most, len(waiting))
        waiting.remove(number)
        if number == 1:
            raise ResourceExhausted("full")

    load = asyncio.run(closed_loop(call, callers=3, seconds=0.2))
    assert most == 3 and numbers == list(range(len(numbers)))
    assert load.statuses == {"OK": len(numbers) - 1, "RESOURCE_EXHAUSTED": 1}
    assert (len(load.latencies), load.errors) == (len(numbers) - 1, {"RESOURCE_EXHAUSTED": "full"})


def test_at_a_fixed_rate_one_stall_counts_against_every_call_that_it_delays():
    async def call(number):
        time.sleep(0.2 if number == 0 else 0)

    load = asyncio.run(fixed_rate(call, rate=100, seconds=0.1))
    assert load.statuses == {"OK": 10}
    assert min(load.latencies) >= 0.2 - 0.09


def test_a_run_ends_though_its_calls_never_do():
    def call(_):
        return asyncio.Event().wait()

    assert asyncio.run(closed_loop(call, 2, 0.1, grace=0)).statuses == {"UNFINISHED": 2}
    load = asyncio.run(fixed_rate(call, 1000, 0.05, grace=0.5, max_in_flight=1))
    assert load.statuses == {"UNFINISHED": 1, "NOT_SENT": 49}
    assert load.as_dict()["latency_ms"] == {}


def test_a_percentile_is_a_latency_that_was_measured():
    load = Load(seconds=4)
    load.latencies.extend(ms / 1000 for ms in range(200, 0, -1))
    assert load.calls_per_second == 50
    assert load.as_dict()["latency_ms"] == pytest.approx({"p50": 100, "p90": 180, "p99": 198, "p99.9": 200, "max": 200})


@pytest.mark.parametrize(("options", "pairs"), [("--callers 2", 5), ("--rate 50 --stream --candidates 7", 7)])
def test_bench_counts_the_calls_that_the_server_saw(line, server, options, pairs):
    before = server.metric("gausscore_pairs_scored_total")
    result = gausscore("bench", *line, *options.split(), "--seconds", 0.2, "--warmup", 0, "--json").json
    assert list(result["statuses"]) == ["OK"]
    assert server.metric("gausscore_pairs_scored_total") - before == pairs * result["statuses"]["OK"]


def test_bench_refuses_two_paces_and_an_absent_model(line):
    assert "give one of them" in gausscore("bench", *line, "--callers", 2, "--rate", 5).error
    assert "give one of them" in gausscore("bench", *line, "--candidates", 2, "--recall", 0.9).error
    assert "absent" in gausscore("bench", "absent", *line[1:]).error


@pytest.mark.parametrize("work", [(), ("--candidates", 20)])
def test_bench_names_no_removed_entity(server, client, work):
    items = Gaussian(np.random.default_rng(0).normal(size=(50, 4)), np.ones((50, 4)))
    client.put_model("bench-removed", entities=items, similarity="kl", removed=np.arange(45))
    run = gausscore(
        "bench", "bench-removed", "--server", server.target, "--seconds", 0.1, "--warmup", 0, "--json", *work
    )
    client.delete_model("bench-removed")
    assert list(run.json["statuses"]) == ["OK"]
