"""Choosing a device on machines whose GPU cannot be used. Only the driver's answers are stood in for."""

import tempfile
from pathlib import Path

import pytest
import torch

from gausscore.errors import InvalidArgument
from gausscore_server.kernels import devices

triton = pytest.importorskip("triton")


def failing(text):
    def fail(*_, **__):
        raise RuntimeError(text)

    return fail


@pytest.fixture
def gpu(monkeypatch):
    """A driver that reports one working GPU, until a test spoils it."""
    monkeypatch.setattr(devices, "_has_driver", lambda: True)
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (7, 5), "get_device_name": "Tesla"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.tensor(1))


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (torch.cuda, "is_available", lambda: False, "finds no CUDA GPU"),
        (torch.cuda, "get_device_capability", lambda _: (6, 0), "Tesla has compute capability 6.0, and 7.5 is needed"),
        (torch, "ones", failing("CUDA error: no kernel image\nSearch for it"), "no kernel image Search"),
    ],
)
def test_auto_takes_the_cpu_and_says_why_but_cuda_is_refused(
    gpu, owner, name, replacement, reason, monkeypatch, caplog
):
    assert devices.has_gpu()
    monkeypatch.setattr(owner, name, replacement)
    assert not devices.has_gpu()
    assert devices.open_backend("auto").name == "cpu"
    (line,) = caplog.messages
    assert line.startswith("using the CPU") and reason in line
    with pytest.raises(InvalidArgument, match=reason):
        devices.open_backend("cuda")


def test_auto_takes_the_cpu_if_the_kernels_cannot_be_built(gpu, monkeypatch, caplog):
    monkeypatch.setattr("gausscore_server.kernels.cuda.backend.CudaBackend", failing("Failed to find C compiler"))
    assert devices.open_backend("auto").name == "cpu"
    assert "Failed to find C compiler" in caplog.text


def test_triton_gets_a_temporary_cache_if_its_own_cannot_be_written(tmp_path, monkeypatch, caplog):
    from triton.runtime.cache import get_cache_manager

    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with triton.knobs.cache.scope():
        devices.open_backend("cuda")
        assert Path(get_cache_manager("ab").put(b"binary", "kernel")).is_relative_to(tmp_path)
    assert "set TRITON_CACHE_DIR" in caplog.text
