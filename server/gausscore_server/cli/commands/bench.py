"""`gausscore bench`: a model's throughput and latency under load."""

import contextlib
import functools
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import numpy as np
import typer
import uvloop
from numpy.typing import NDArray

from gausscore import AsyncClient, AsyncModel, ModelInfo
from gausscore.errors import Error, InvalidArgument
from gausscore_server.cli.connection import Device, ModelArgument, Remote, any_query, model_address
from gausscore_server.cli.load import MAX_IN_FLIGHT, PERCENTILES, Caller, Load, closed_loop, fixed_rate
from gausscore_server.cli.options import Recall
from gausscore_server.cli.output import AsJson, counted, note, print_json, print_table, progress, say
from gausscore_server.process import gc_tuning

_DISTINCT_QUERIES = 4096
_PRESENT_ENTITIES = 1 << 16
_LATE = 0.05  # seconds
_BUSY = 0.9  # of a core, from which the generator itself may be what limits the load


@dataclass(frozen=True)
class Workload:
    callers: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_IN_FLIGHT, help="Callers that each wait for their reply; 1 without --rate."),
    ] = None
    rate: Annotated[
        float | None, typer.Option(min=0.01, max=1e6, help="Calls a second, each timed from when it was due.")
    ] = None
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="How long to measure.")] = 10
    warmup: Annotated[float, typer.Option(min=0, max=3600, help="Seconds of the same load before that.")] = 1
    stream: Annotated[bool, typer.Option("--stream", help="Send the calls on one stream, not as unary ones.")] = False
    k: Annotated[int, typer.Option("-k", min=1, help="The answers to each top-k call.")] = 10
    recall: Recall = None
    candidates: Annotated[
        int, typer.Option(min=0, max=1 << 20, help="Score this many candidates a call, in place of top-k.")
    ] = 0
    timeout: Annotated[float, typer.Option(min=0.001, max=3600, help="Each call's deadline, in seconds.")] = 5
    seed: Annotated[int, typer.Option(min=0, help="The seed of the random queries.")] = 0

    def describe(self) -> str:
        work = f"Scoring {counted(self.candidates, 'candidate')}" if self.candidates else f"Top {self.k}"
        work += f" with recall {self.recall:g}" if self.recall else ""
        pace = f"{self.rate:g} calls/s" if self.rate else counted(self.callers or 1, "caller")
        return f"{work}, {'one stream' if self.stream else 'unary calls'}, {pace}, {self.seconds:g} s"


def bench(
    model: ModelArgument, *, workload: Workload, as_json: AsJson = False, device: Device = "auto", remote: Remote
) -> None:
    """Put load on a model with random queries, and report calls/s and latency percentiles."""
    if workload.rate and workload.callers:
        raise InvalidArgument("--callers and --rate are two ways to pace the calls; give one of them")
    if workload.recall and workload.candidates:
        raise InvalidArgument("--recall is for top-k calls, and --candidates replaces those; give one of them")
    if np.isnan([workload.rate or 0, workload.seconds, workload.warmup, workload.timeout]).any():
        raise InvalidArgument("--rate, --seconds, --warmup and --timeout must be numbers, not nan")
    with model_address(model, remote, device) as (arguments, name), progress(workload.describe()):
        gc_tuning.settle()  # a long pause would show as the server's latency
        info, load, busy = uvloop.run(measure(arguments, name, workload))
    if not remote.server:
        note("the server shared this process with the load; for a deployment's figures, use --server")
    elif busy > _BUSY:
        note(f"this command used {busy:.0%} of a core, so it may be the limit; run several at once")
    if load.lag > _LATE:
        note(f"this command fell up to {load.lag:.2f} s behind its schedule, which counts in the latencies")
    if as_json:
        print_json({"model": model, "version": info.version, "workload": asdict(workload), **load.as_dict()})
    else:
        say(workload.describe())
        say()
        print_table(LOAD_COLUMNS, [load_row(load)])
        say()
        statuses = load.statuses.most_common()
        print_table(["Status", ">Calls", ""], ([name, f"{n:,}", load.errors.get(name, "")] for name, n in statuses))
    if not load.latencies:
        raise Error("no call succeeded")


LOAD_COLUMNS = [">Calls/s", *(f">{name} ms" for name in PERCENTILES)]


def load_row(load: Load) -> list[str]:
    latencies = (f"{load.percentile(each) * 1e3:,.2f}" if load.latencies else "-" for each in PERCENTILES.values())
    return [f"{load.calls_per_second:,.0f}", *latencies]


async def measure(arguments: dict[str, Any], name: str, workload: Workload) -> tuple[ModelInfo, Load, float]:
    """The model's description, the run's results, and the fraction of a core that this command used."""
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(**arguments))
        model = client.model(name)
        info = await model.info()
        if workload.stream:
            model = await stack.enter_async_context(model.stream())
        call = _random_calls(model, info, await _entity_ids(model, info), workload)
        if workload.rate:
            run = functools.partial(fixed_rate, call, workload.rate, grace=workload.timeout)
        else:
            run = functools.partial(closed_loop, call, workload.callers or 1, grace=workload.timeout)
        if workload.warmup:
            await run(workload.warmup)
        cpu = time.thread_time()
        load = await run(workload.seconds)
        return info, load, (time.thread_time() - cpu) / load.seconds


async def _entity_ids(model: AsyncModel, info: ModelInfo) -> Sequence[int]:
    """The entities to draw from. If some are removed, these are the answers to one query, which are all present."""
    if not info.removed:
        return range(info.entities)
    return list((await model.top_k(**any_query(info), k=_PRESENT_ENTITIES, labels=False)).ids[0])


def _random_calls(model: AsyncModel, info: ModelInfo, entities: Sequence[int], workload: Workload) -> Caller:
    """One query a call, by id. The queries are drawn beforehand, so that a call costs little more than its sending."""
    random = np.random.default_rng(workload.seed)

    def draw(ids: Sequence[int], count: int) -> NDArray[np.int64]:
        return np.array([ids[place] for place in random.integers(len(ids), size=count).tolist()])

    given = {"heads": entities, "relations": range(info.relations)} if info.relations else {"items": entities}
    columns = {name: draw(ids, _DISTINCT_QUERIES)[:, None] for name, ids in given.items()}
    pool = draw(entities, _DISTINCT_QUERIES + workload.candidates)
    search = {"k": workload.k, "recall": workload.recall}
    queries: list[dict[str, Any]] = [
        {name: column[i] for name, column in columns.items()}
        | ({"candidates": pool[i : i + workload.candidates]} if workload.candidates else search)
        for i in range(_DISTINCT_QUERIES)
    ]
    send = model.score_candidates if workload.candidates else model.top_k
    return lambda number: send(**queries[number % _DISTINCT_QUERIES], timeout=workload.timeout)
