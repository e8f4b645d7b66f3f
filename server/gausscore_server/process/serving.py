"""The server as a process: its threads, its metrics port, its signals and its exit."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import threadpoolctl
import uvloop
from prometheus_client import disable_created_metrics, start_http_server

from gausscore_server import start_failures
from gausscore_server.engine.telemetry import Telemetry
from gausscore_server.kernels.cpu import cores
from gausscore_server.process import allocator, gc_tuning, logs, torchrun
from gausscore_server.rpc import tracing
from gausscore_server.rpc.server import Config, serving
from gausscore_server.shards.rank_info import RankInfo

log = logging.getLogger(__name__)
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SWITCH_SECONDS = 0.0005  # how long a worker thread may keep the GIL from the event loop
_SLOW_START_SECONDS = 5.0
_PAST_GRACE_SECONDS = 2.0


def run(config: Config, metrics_port: int, otlp_endpoint: str, rank_timeout_seconds: float) -> None:
    """Serve until a signal comes, then drain and end the process."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    allocator.keep_freed_memory()
    disable_created_metrics()  # type: ignore[no-untyped-call]  # for the whole process, so not in `Telemetry`
    process, drain_seconds = RankInfo.find(), config.grace_seconds + _PAST_GRACE_SECONDS
    if process:
        cores.divide(process.local_size)
    with start_failures.explained():
        if process and process.rank:
            torchrun.follow(process, rank_timeout_seconds, config.device, drain_seconds)
        trace, flush = tracing.start(otlp_endpoint) if otlp_endpoint else (None, None)
    telemetry = Telemetry(trace)
    torchrun.check_shutdown_timeout(drain_seconds)
    if process:
        config = replace(config, open_backend=partial(torchrun.lead, process, rank_timeout_seconds, telemetry.registry))
    if "OMP_NUM_THREADS" not in os.environ:  # BLAS and torch would count the host's cores, not the container's
        os.environ["OMP_NUM_THREADS"] = str(cores.count())
        threadpoolctl.threadpool_limits(cores.count())
    uvloop.run(_serve(config, telemetry, metrics_port, flush))


async def _serve(config: Config, telemetry: Telemetry, metrics_port: int, flush: Callable[[], object] | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_exception_handler(logs.report_loop_error)
    for number in _SIGNALS:
        loop.add_signal_handler(number, _exit)
    facts: dict[str, Any] = {"threads": cores.count()}
    if metrics_port >= 0:
        facts["metrics_port"] = start_http_server(metrics_port, config.host, telemetry.registry)[0].server_port
    slow = loop.call_later(_SLOW_START_SECONDS, log.info, "starting: compiling kernels or loading models")
    async with serving(config, telemetry) as target:
        slow.cancel()
        for number in _SIGNALS:
            loop.add_signal_handler(number, stop.set)
        gc_tuning.settle()
        if config.access.sends_tokens_in_the_clear(config.host):
            log.warning("tokens reach this server unencrypted; set --tls-certificate, unless a proxy ends TLS")
        log.info("ready", extra={"address": target, **facts})
        await stop.wait()
        for number in _SIGNALS:
            loop.add_signal_handler(number, _exit)
        threading.Timer(config.grace_seconds + _PAST_GRACE_SECONDS, _exit).start()
    if flush:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(flush), _PAST_GRACE_SECONDS)
    _exit()


def _exit() -> NoReturn:
    """Exit without waiting for a thread that compiles or loads. That is safe, as files are written atomically."""
    log.info("stopped")
    os._exit(0)
