"""From a device's name to its back end, which is imported, and so compiled, only when asked for."""

import ctypes
import re
from importlib.util import find_spec

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Backend


def open_backend(device: str) -> Backend:
    """The back end for "cpu", "cuda" or "cuda:N"; "auto" takes a GPU when there is one."""
    if device == "auto":
        device = "cuda" if has_gpu() else "cpu"
    if device == "cpu":
        from gausscore_server.kernels.cpu.backend import CpuBackend

        return CpuBackend()
    if re.fullmatch(r"cuda(:\d+)?", device):
        if not find_spec("triton"):
            raise InvalidArgument(
                f"device is {device!r}, but Triton is not installed; use cpu, or install a CUDA build of torch"
            )
        from gausscore_server.kernels.cuda.backend import CudaBackend

        return CudaBackend(device)
    raise InvalidArgument(f"device is {device!r}; it must be auto, cpu, cuda or cuda:N")


def has_gpu() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # without a driver, spare the seconds that importing torch takes
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
