"""Which device a rank takes, and what a process on its own is spared."""

from pathlib import Path

import pytest

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.devices import has_gpu
from gausscore_server.process.torchrun import choose_device
from gausscore_server.shards.rank_info import RankInfo
from tests.servers import Server


def test_each_rank_takes_the_gpu_of_its_place_on_its_machine():
    place = RankInfo(rank=5, size=8, local_rank=1, local_size=4)
    assert [choose_device(place, name) for name in ("cuda", "cpu")] == ["cuda:1", "cpu"]
    assert choose_device(place, "auto") == ("cuda:1" if has_gpu() else "auto")


def test_one_gpu_is_refused_for_several_ranks():
    assert choose_device(RankInfo(rank=1, size=2, local_rank=0, local_size=1), "cuda:3") == "cuda:3"
    with pytest.raises(InvalidArgument, match="each of this machine's 2 ranks needs a GPU of its own"):
        choose_device(RankInfo(rank=1, size=2, local_rank=1, local_size=2), "cuda:3")


def test_a_server_on_its_own_never_imports_torch():
    with Server() as server:
        libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "libllvmlite" in libraries
    assert "libtorch" not in libraries
