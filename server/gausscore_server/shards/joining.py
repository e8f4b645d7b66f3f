"""How the ranks meet: torchrun's store, and a process group for each channel."""

import logging
import os
import socket
import time
import uuid
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import psutil
import torch
import torch.distributed as dist

from gausscore.errors import FailedPrecondition, Unavailable
from gausscore_server.shards.channel import Channel, Route
from gausscore_server.shards.rank_info import RankInfo
from gausscore_server.shards.shard import HEARTBEAT, LOADS, SCANS

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_LONG = timedelta(minutes=15)  # for a machine to arrive and compile its kernels, or for one step of a load
_FOREVER = timedelta(days=3650)
_LEADER_SLACK = 3  # rank 0's heartbeat shares the GIL with long steps, such as indexing a model's labels


def join(info: RankInfo, device: str, timeout_seconds: float) -> dict[str, Channel]:
    """Wait for every rank, and return the channels by name. A rank that stays silent for the timeout is lost."""
    if info.on_one_machine:
        interface = next(name for name, own in psutil.net_if_addrs().items() if _LOOPBACK in (a.address for a in own))
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface)
    timeout, leads = timedelta(seconds=timeout_seconds), info.rank == 0
    waits = {
        LOADS: _LONG if leads else _FOREVER,
        SCANS: timeout if leads else _FOREVER,
        HEARTBEAT: timeout if leads else timeout * _LEADER_SLACK,
    }
    try:
        store = _fresh_store(_open_store(info), info, f"gausscore {version('gausscore')} on {device.split(':')[0]}")
        dist.init_process_group("gloo", store=store, rank=info.rank, world_size=info.size, timeout=_LONG)
        remainders = {SCANS: _open_nccl(info, device)} if device != "cpu" and torch.cuda.is_available() else {}
        dist.barrier()  # the short timeouts hold for making their groups too
        return {
            name: Channel(Route(dist.new_group(timeout=wait)), remainders.get(name)) for name, wait in waits.items()
        }
    except RuntimeError as error:
        raise Unavailable(f"rank {info.rank} cannot join the others: {str(error).splitlines()[0]}") from None


def _open_store(info: RankInfo) -> Any:
    """torchrun's store, or rank 0's where torchrun shares none. Left to itself, either listens on every interface."""
    host, port = _LOOPBACK if info.on_one_machine else os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts = info.rank == 0 and os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True"
    listener = socket.create_server((host, port)).detach() if hosts and info.on_one_machine else None
    if info.rank == 0 and info.on_one_machine and not hosts:
        log.warning("torchrun's own store listens on every interface; docs/scaling.md has a command without it")
    return dist.TCPStore(  # type: ignore[attr-defined]
        host, port, is_master=hosts, timeout=_LONG, wait_for_workers=False, master_listen_fd=listener
    )


def _fresh_store(store: Any, info: RankInfo, build: str) -> Any:
    """A part of the store that is this start's alone, once all ranks have come with the same `build`.

    torchrun's store outlives a restart, and Gloo would dial the dead ranks' addresses in it. Machines count
    their restarts apart, so rank 0 makes up a prefix, and hands it to each rank under that rank's new token.
    """
    token = uuid.uuid4().hex
    if info.rank:
        store.set(f"gausscore/rank/{info.rank}", token)
        token, _, wanted = store.get(f"gausscore/welcome/{token}").decode().partition(" ")
        if build != wanted:
            raise FailedPrecondition(f"rank {info.rank} runs {build}, and rank 0 runs {wanted}; they must agree")
        store.add(f"{token}/arrived", 1)
    while info.rank == 0 and store.add(f"{token}/arrived", 0) < info.size - 1:
        for rank in range(1, info.size):
            store.set(f"gausscore/welcome/{store.get(f'gausscore/rank/{rank}').decode()}", f"{token} {build}")
        time.sleep(0.05)
    return dist.PrefixStore(token, store)  # type: ignore[attr-defined]


def _open_nccl(info: RankInfo, device: str) -> Route:
    """NCCL connects two ranks on their first transfer, which takes longer than a scan may; so make one each way."""
    torch.cuda.set_device(device)
    group, byte = dist.new_group(backend="nccl", timeout=_LONG), torch.zeros(1, dtype=torch.uint8, device=device)
    for peer in range(1, info.size) if info.rank == 0 else [0]:
        for transfer in (dist.send, dist.recv) if info.rank == 0 else (dist.recv, dist.send):
            transfer(byte, peer, group)
    torch.cuda.synchronize(device)
    return Route(group, device)
