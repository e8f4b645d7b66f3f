"""`gausscore serve` as one of torchrun's processes, or shards. Shard 0 is the server, and the others only hold rows.

A shard that loses contact with another exits with status 1, and torchrun then restarts them all.
"""

import logging
import math
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from prometheus_client import CollectorRegistry

from gausscore.errors import InvalidArgument
from gausscore_server.engine.kernel_check import check_kernels
from gausscore_server.kernels.devices import has_gpu, open_backend
from gausscore_server.kernels.interface import Backend
from gausscore_server.process import gc_tuning
from gausscore_server.shards.backend import ShardedBackend
from gausscore_server.shards.group import RankGroup
from gausscore_server.shards.rank_info import RankInfo
from gausscore_server.shards.shard import Shard

log = logging.getLogger(__name__)
_SIGNAL_SECONDS = 0.25
_LINGER_SECONDS = 2.0  # for health to turn unready, and for the calls in progress to be told why they failed


def check_shutdown_timeout(drain_seconds: float) -> None:
    """Warn if torchrun started this process, and will kill it before its grace period is over."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    allowed = int(os.environ.get("PET_SHUTDOWN_TIMEOUT") or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or 30)
    if drain_seconds > allowed:
        log.warning(
            "torchrun kills the server %d seconds after SIGTERM, before --grace-seconds is over;"
            " start it with TORCH_ELASTIC_SHUTDOWN_TIMEOUT=%d",
            allowed,
            math.ceil(drain_seconds),
        )


def choose_device(process: RankInfo, wanted: str) -> str:
    """This shard's device, when every shard is asked for `wanted`."""
    if wanted == "cuda" or (wanted == "auto" and has_gpu()):
        return f"cuda:{process.local_rank}"
    if wanted.startswith("cuda:") and process.local_size > 1:
        raise InvalidArgument(
            f"device is {wanted!r}, but each of this machine's {process.local_size} ranks needs a GPU of its own;"
            " use cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    return wanted


def lead(process: RankInfo, timeout_seconds: float, metrics: CollectorRegistry, device: str) -> Backend:
    """Wait until every shard has joined, and return shard 0's back end."""
    group = _join(process, device, timeout_seconds)
    metrics.register(group)

    def exit_when_lost() -> None:
        group.lost.wait()
        _report_loss(group)
        time.sleep(_LINGER_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_when_lost, name="gausscore-exit", daemon=True).start()
    return ShardedBackend(group)


def follow(process: RankInfo, timeout_seconds: float, device: str, drain_seconds: float) -> NoReturn:
    """Work for shard 0 until it exits. After a signal, allow it at most `drain_seconds` to finish its calls."""
    signals, stopping = (signal.SIGTERM, signal.SIGINT), threading.Event()

    def drain(*_: object) -> None:
        stopping.set()
        threading.Timer(drain_seconds, os._exit, [0]).start()

    for number in signals:
        signal.signal(number, lambda *_: os._exit(0))
    # Join on another thread, because Python handles no signal while the main thread waits inside torch.
    group = ThreadPoolExecutor(1).submit(_join, process, device, timeout_seconds).result()
    for number in signals:
        signal.signal(number, drain)
    gc_tuning.settle()
    group.follow()
    while not group.lost.wait(_SIGNAL_SECONDS):  # a signal that another thread took is handled when this one wakes
        pass
    time.sleep(_SIGNAL_SECONDS)  # shard 0 may have got its signal and exited before this shard got its own
    if not stopping.is_set():
        _report_loss(group)
    os._exit(0 if stopping.is_set() else 1)


def _join(process: RankInfo, device: str, timeout_seconds: float) -> RankGroup:
    from gausscore_server.shards.joining import join

    backend = open_backend(choose_device(process, device))
    if process.rank:  # the engine checks shard 0's
        check_kernels(backend)
    group = RankGroup(Shard(backend, process), join(process, backend.name, timeout_seconds))
    log.info("joined", extra={"rank": process.rank, "ranks": process.size, "device": backend.name, "pid": os.getpid()})
    return group


def _report_loss(group: RankGroup) -> None:
    log.error("a rank is lost, so this one exits", extra={"rank": group.shard.info.rank, "reason": group.reason})
