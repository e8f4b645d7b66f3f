"""Opening a back end by its device's name. Importing a back end compiles it, so only the chosen one is imported."""

import atexit
import ctypes
import logging
import re
import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Backend
from gausscore_server.start_failures import one_line

log = logging.getLogger(__name__)
_OLDEST_CAPABILITY = (7, 5)  # Turing, such as the T4


def open_backend(device: str) -> Backend:
    """The back end for "cpu", "cuda" or "cuda:N". "auto" takes a GPU that works, and otherwise the CPU."""
    if device == "auto" and _has_driver():
        try:
            if not (problem := _gpu_problem(0)):
                return _open_cuda("cuda")
        except Exception as error:  # for example, Triton finds no C compiler
            problem = one_line(error)
        log.warning("using the CPU, because the GPU cannot be used: %s", problem)
    if device in ("auto", "cpu"):
        from gausscore_server.kernels.cpu.backend import CpuBackend

        return CpuBackend()
    if not (named := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise InvalidArgument(f"device is {device!r}; it must be auto, cpu, cuda or cuda:N")
    if not find_spec("triton"):
        raise InvalidArgument(
            f"device is {device!r}, but Triton is not installed; use cpu, or install a CUDA build of torch"
        )
    import torch

    index = int(named[1] or 0)
    if index < torch.cuda.device_count() and (problem := _gpu_problem(index)):  # the back end reports an absent GPU
        raise InvalidArgument(f"device is {device!r}, but {problem}; use the device cpu")
    return _open_cuda(device)


def has_gpu() -> bool:
    """Whether torch can use this machine's first GPU."""
    return _has_driver() and not _gpu_problem(0)


def _has_driver() -> bool:
    """Whether NVIDIA's driver is installed. Without it, there is no need to spend seconds on importing torch."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _gpu_problem(index: int) -> str | None:
    """Why a GPU cannot be used, if it cannot. `torch.cuda.is_available()` is true even of one that runs no kernel."""
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch would report the same problem on many lines
        try:
            if not torch.cuda.is_available():
                return f"torch {torch.__version__} finds no CUDA GPU"
            if (capability := torch.cuda.get_device_capability(index)) < _OLDEST_CAPABILITY:
                found, needed = (f"{major}.{minor}" for major, minor in (capability, _OLDEST_CAPABILITY))
                return f"the {torch.cuda.get_device_name(index)} has compute capability {found}, and {needed} is needed"
            torch.ones(1, device=f"cuda:{index}").item()
        except RuntimeError as error:
            return f"torch {torch.__version__} cannot run on cuda:{index} ({one_line(error)})"
    return None


def _open_cuda(device: str) -> Backend:
    _ensure_triton_cache()
    from gausscore_server.kernels.cuda.backend import CudaBackend

    return CudaBackend(device)


def _ensure_triton_cache() -> None:
    """Triton cannot compile without a folder to write to, so give it a temporary one if its own is unusable."""
    from triton import knobs

    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        log.warning("Triton's cache cannot be written, so every start compiles the kernels; set TRITON_CACHE_DIR")
        knobs.cache.dir = tempfile.mkdtemp(prefix="gausscore-triton-")
        atexit.register(shutil.rmtree, knobs.cache.dir, ignore_errors=True)
