"""Real servers for the tests. Without a GPU, the CUDA back end runs in Triton's interpreter."""

import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gausscore_server.kernels.devices import has_gpu
from tests.servers import Server

if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """`gausscore serve` on the CPU with default settings and no folder. Tests share it, so they name their models."""
    with Server() as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with server.client() as connected:
        yield connected


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device_client(request):
    """A client of a server on each back end."""
    return request.getfixturevalue("client" if request.param == "cpu" else "cuda_client")


@pytest.fixture(scope="session")
def cuda_client():
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    with Server("--device", "cuda") as running, running.client(timeout=None) as connected:
        yield connected


@pytest.fixture(scope="session")
def wn18rr():
    """The folder with WN18RR, a model trained on it, and PyKEEN's figures for that model."""
    folder = Path(os.environ.get("GAUSSCORE_WN18RR", Path(__file__).parents[2] / "shared" / "data" / "wn18rr"))
    if not folder.is_dir():
        pytest.skip("the WN18RR data is absent; GAUSSCORE_WN18RR names its folder")
    return folder
