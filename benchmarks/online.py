"""Online calls on WN18RR beside PyKEEN behind mosec and a bare echo: latency, throughput and overload."""

import asyncio
import contextlib
import time
from collections import defaultdict

import grpc
import numpy as np
import psutil
import uvloop
from matplotlib.figure import Figure

import gausscore
from benchmarks import wn18rr
from benchmarks.hosts import HttpCaller, hosted
from benchmarks.measure import DOCS, compare, duration, has_wn18rr, heading, row, verdict
from gausscore_server.cli.load import closed_loop, fixed_rate
from tests.operating import logged
from tests.servers import Server

SECONDS, ROUNDS = 2, 4  # contenders take turns, and each keeps its best round


def caller(top_10):
    queries = wn18rr.triples("test")[:, :2].tolist()
    return lambda number: top_10(*queries[number % len(queries)])


def top_10_of(model):
    return lambda head, relation: model.top_k(heads=[head], relations=[relation], k=10)


def top_10_over_http(server, model):
    port = int(logged(server, "listening for HTTP")[0]["http_address"].rpartition(":")[2])
    post = HttpCaller(port, "/v1/top_k").post
    return lambda head, relation: post({"model": model.name, "queries": {"heads": [head], "relations": [relation]}})


async def measured(call, callers):
    await closed_loop(call, callers, 0.3)
    load = await closed_loop(call, callers, SECONDS)
    assert set(+load.statuses) == {"OK"}, load.errors
    return load


def blocking_median(call):
    marks = []
    for number in range(700):
        marks.append(time.perf_counter())
        call(number)
    return float(np.median(np.diff(marks)))


async def beside_mosec(server, model):
    with hosted("mosec") as (_, port), server.client() as blocking:
        async with model.stream() as streamed:
            post, waiting = HttpCaller(port, "/inference").post, caller(top_10_of(blocking.model(model.name)))
            calls = {
                "mosec": caller(lambda *query: post(query)),
                "unary": caller(top_10_of(model)),
                "on a stream": caller(top_10_of(streamed)),
                "over HTTP": caller(top_10_over_http(server, model)),
            }
            for number in range(20):
                expected = (await calls["mosec"](number))["ids"]
                assert (await calls["unary"](number)).ids[0].tolist() == expected
                assert (await calls["over HTTP"](number))["ids"] == [expected]
            medians, rates = defaultdict(lambda: np.inf), defaultdict(float)
            for _ in range(ROUNDS):
                medians["blocking"] = min(medians["blocking"], blocking_median(waiting))
                for name, call in calls.items():
                    medians[name] = min(medians[name], (await measured(call, 1)).percentile(50))
                    rates[name] = max(rates[name], (await measured(call, 32)).calls_per_second)
            curves = {name: await curve(call, rates[name]) for name, call in calls.items()}
    alone, crowd = medians["mosec"], rates["mosec"]
    compare("Median latency, one caller, `Client`", medians["blocking"], "mosec", alone, 4)
    for name, target in (("unary", 8), ("on a stream", 12), ("over HTTP", 8)):
        who = name if "HTTP" in name else f"`AsyncClient`, {name}"
        compare(f"Median latency, one caller, {who}", medians[name], "mosec", alone, 4)
        rate = rates[name]
        goal = verdict(f"{target}x", rate >= target * crowd)
        row(f"Calls/s, 32 callers, {name}", f"{rate:,.0f}", f"mosec, {crowd:.0f}", f"{rate / crowd:.3g}x", goal)
    plot(curves)


async def curve(call, most):
    loads = [await fixed_rate(call, most * share, 3) for share in (0.05, 0.2, 0.4, 0.6, 0.75, 0.9)]
    return np.array([(load.calls_per_second, 1e3 * load.percentile(50), 1e3 * load.percentile(99)) for load in loads])


def plot(curves):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="calls a second", ylabel="latency, ms")
    for name, points in curves.items():
        (line,) = axes.plot(
            *points.T[:2], "o-", label="PyKEEN behind mosec" if name == "mosec" else f"gausscore, {name}"
        )
        axes.plot(*points.T[::2], ":", color=line.get_color())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set_title("Top 10 on WN18RR at a fixed rate: median (solid) and p99 (dotted)")
    axes.legend()
    figure.savefig(DOCS / "latency.svg", metadata={"Date": None})


async def cpu_a_call(process, call, callers):
    await closed_loop(call, callers, 0.3)
    before = sum(psutil.Process(process.pid).cpu_times()[:2])
    load = await closed_loop(call, callers, SECONDS)
    return (sum(psutil.Process(process.pid).cpu_times()[:2]) - before) / load.statuses["OK"]


async def beside_echo(server, model):
    lists = np.random.default_rng(0).integers(len(wn18rr.labels("entities")), size=(1000, 1, 100))
    with hosted("echo") as (process, port):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            echo = channel.unary_unary("/bare/Echo")

            def score(n):
                return model.score_candidates(heads=[n % 40_000], relations=[n % 11], candidates=lists[n % 1000])

            hosts = [(process, lambda _: echo(bytes(1024))), (server.process, score)]
            for callers in (1, 32):
                rounds = [[await cpu_a_call(*host, callers) for host in hosts] for _ in range(ROUNDS)]
                bare, ours = np.min(rounds, axis=0)
                work = f"Server CPU to score 100 candidates, {callers} in flight"
                row(
                    work,
                    duration(ours),
                    f"bare echo, {duration(bare)}",
                    f"{ours / bare:.2f}x the echo",
                    verdict("at most 2x", ours <= 2 * bare),
                )


async def tails(model):
    """The p99 of an idle server, and then of one that evaluates."""
    call = caller(top_10_of(model))
    idle = (await fixed_rate(call, 200, 5)).percentile(99)
    evaluation = asyncio.create_task(model.evaluate(np.tile(wn18rr.triples("train"), (2, 1))))
    await asyncio.sleep(2)
    busy = (await fixed_rate(call, 200, 5)).percentile(99)
    assert not evaluation.done()
    evaluation.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await evaluation
    return idle, busy


async def during_evaluation(model):
    idle, busy = np.min([await tails(model) for _ in range(ROUNDS)], axis=0)
    row(
        "p99 at 200 calls/s while an evaluation runs",
        duration(busy),
        f"idle, {duration(idle)}",
        f"{(busy - idle) * 1e3:+.2f} ms",
        verdict("+5 ms", busy - idle <= 0.005),
    )


async def overload(server, model):
    """Calls of 64 queries, as fast as one Python process can send them, up to ten times what the server answers."""
    heads, relations, _ = wn18rr.triples("test")[:64].T
    expected, memory = (await model.top_k(heads=heads, relations=relations, labels=False)).ids, []

    async def call(_):
        assert np.array_equal((await model.top_k(heads=heads, relations=relations, labels=False)).ids, expected)

    async def watch():
        while True:
            await asyncio.sleep(1)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)

    capacity, before = (await measured(call, 4)).calls_per_second, (await measured(call, 1)).percentile(50)
    watching = asyncio.create_task(watch())
    load = await fixed_rate(call, 10 * capacity, 60, grace=15)
    watching.cancel()
    after = (await closed_loop(call, 1, 2)).percentile(50)
    del load.statuses["NOT_SENT"]  # those measure this process, which shares its cores with the server
    rate = load.statuses.total() / 60
    statuses, flat = +load.statuses, max(memory[-20:]) < 1.05 * max(memory[:20])
    row(
        f"A minute at {rate:,.0f} calls/s of 64 queries, {rate / capacity:.1f} times its capacity",
        ", ".join(f"{count:,} {status}" for status, count in statuses.items()),
        "",
        f"peak memory {max(memory[:20]):.0f} MB in the first 20 s and {max(memory[-20:]):.0f} MB in the last;"
        f" median {duration(before)} before and {duration(after)} after",
        verdict(
            "right or refused; flat; recovers",
            set(statuses) == {"OK", "RESOURCE_EXHAUSTED"} and flat and after < 1.5 * before,
        ),
    )


async def main():
    heading("Online")
    with Server("--http-port", 0) as server:
        async with gausscore.AsyncClient(server.target) as client:
            model = await wn18rr.put(client, entity_labels=wn18rr.labels("entities"))
            await beside_mosec(server, model)
            await beside_echo(server, model)
            await during_evaluation(model)
            await overload(server, model)


if __name__ == "__main__" and has_wn18rr("the online suite"):
    uvloop.run(main())
