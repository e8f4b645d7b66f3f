"""`embedded()` starts wherever Python runs, and leaves its host's process as it found it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import gausscore
from gausscore_server import embedded
from gausscore_server.rpc import server


@pytest.mark.parametrize("name", ["job-" * 30, "a b#c?%41é"])
def test_it_starts_whatever_the_temporary_folder_is_called(name, monkeypatch):
    with tempfile.TemporaryDirectory() as short:
        (folder := Path(short, name)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        with embedded(device="cpu") as client:
            assert client.models() == []
        assert not any(folder.iterdir())


def test_it_leaves_the_hosts_metrics_and_environment_alone():
    script = """
import os, prometheus_client
before = dict(os.environ)
prometheus_client.Counter("host", "The host's own.")
from gausscore_server import embedded
with embedded(device="cpu") as client:
    client.models()
    print(b"host_created" in prometheus_client.generate_latest(), dict(os.environ.items() ^ before.items()))
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GRPC_", "KMP_"))}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True {}\n"


def test_an_unexpected_failure_to_start_is_an_error_of_one_line(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: unknown error\nCompile with `TORCH_USE_CUDA_DSA`")

    monkeypatch.setattr(server, "Engine", fail)
    with pytest.raises(gausscore.Internal) as failure, embedded(device="cpu"):
        pass
    assert str(failure.value) == (
        "the server cannot start: RuntimeError: CUDA error: unknown error Compile with `TORCH_USE_CUDA_DSA`"
    )
