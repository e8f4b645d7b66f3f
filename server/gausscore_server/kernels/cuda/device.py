"""Where tensors live and kernels run: a GPU, or the host under Triton's interpreter."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import psutil
import torch
import triton
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.cuda import counting, preparing, scans, screen
from gausscore_server.kernels.cuda.jit import ALIGNMENT, Kernel, Tile

_ALIGNMENT: int = ALIGNMENT.value
_TYPES = {np.dtype(name): getattr(torch, name) for name in ("float32", "int64", "int32", "int8")}
_PROCESSOR_TERMS = 60_000_000  # in two milliseconds: 128 lanes at 1.7 GHz, and 7 instructions a term


def variants(capability: int) -> list[tuple[Kernel, int, Tile]]:
    """Every binary that a GPU of this compute capability, such as 75 for 7.5, needs for its scans."""
    direct = preparing.VARIANTS + scans.VARIANTS + counting.VARIANTS
    return direct + (screen.VARIANTS if capability >= screen.LEAST_CAPABILITY else [])


class Device(Protocol):
    name: str
    capability: int
    place: torch.device
    slice_terms: int

    def load(self, wanted: list[tuple[Kernel, int, Tile]]) -> None:
        """Compile these binaries, and make them ready to launch."""

    def scanning(self) -> AbstractContextManager[None]:
        """The context for reading tables. Its last step must download a result, which waits for the rest."""

    def loading(self) -> AbstractContextManager[None]:
        """The context for making and filling tables, which holds up no scan. The work is done when it ends."""

    def fit(self, tile: Tile, queries: int, rows: int) -> Tile:
        """The tile to launch with, given the one that the kernel is tuned for and the size of the job."""

    def launch(self, kernel: Kernel, form: int, tile: Tile, programs: int, *arguments: Any) -> None: ...

    def memory(self) -> tuple[int, int]: ...

    def check(self) -> None: ...


def upload(device: Device, *arrays: NDArray[Any]) -> list[torch.Tensor]:
    """Flat copies of arrays on the device, made by one transfer that the caller does not wait for."""
    sizes = [size for array in arrays for size in (array.nbytes, _ALIGNMENT - array.nbytes % _ALIGNMENT)]
    staged = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=device.place.type != "cpu")
    host, start = staged.numpy(), 0
    for array, gap in zip(arrays, sizes[1::2], strict=True):
        np.ndarray(array.shape, array.dtype, host, start)[...] = array
        start += array.nbytes + gap
    pieces = staged.to(device.place, non_blocking=True).split_with_sizes(sizes)[::2]
    return [piece.view(_TYPES[array.dtype]) for piece, array in zip(pieces, arrays, strict=True)]


def download(tensor: torch.Tensor) -> NDArray[Any]:
    """A copy on the host, once the stream's work is done. Pinned memory spares the driver a second copy."""
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor).numpy()


def _index(name: str, present: int) -> int:
    index = int(name.partition(":")[2] or 0)
    if index >= present:
        raise InvalidArgument(f"device is {name!r}, but the last GPU here is cuda:{present - 1}")
    return index


class Gpu:
    """One GPU, with every kernel for scans compiled and loaded."""

    def __init__(self, name: str) -> None:
        if not torch.cuda.is_available():
            raise InvalidArgument(
                f"device is {name!r}, but torch {torch.__version__} finds no CUDA GPU; "
                "use the device cpu, or install NVIDIA's driver and a CUDA build of torch"
            )
        index = _index(name, torch.cuda.device_count())
        self.name, self.place = f"cuda:{index}", torch.device("cuda", index)
        self.slice_terms = _PROCESSOR_TERMS * torch.cuda.get_device_properties(index).multi_processor_count
        self._scans = torch.cuda.Stream(index, priority=-1)  # type: ignore[no-untyped-call]
        self._loads = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]
        major, minor = torch.cuda.get_device_capability(index)
        self.capability = 10 * major + minor
        self._binaries: dict[tuple[Kernel, int, Tile], Any] = {}
        self.load(variants(self.capability))

    def load(self, wanted: list[tuple[Kernel, int, Tile]]) -> None:
        with self.loading():
            torch.zeros(1, device=self.place)  # gives this thread the GPU's context, into which Triton loads
            target = triton.runtime.driver.active.get_current_target()
            for kernel, form, tile in wanted:
                binary = kernel.compile(form, tile, target)
                binary[1, 1, 1]  # choosing a grid loads the binary, and launches nothing
                self._binaries.setdefault((kernel, form, tile), binary)

    @contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[None]:
        """As `torch.cuda.stream`, which takes several times as long."""
        with torch.cuda.device(self.place.index):
            before = torch.cuda.current_stream(self.place.index)
            torch.cuda.set_stream(stream)
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise MemoryError(f"{self.name} is out of memory: {error}") from None
            finally:
                torch.cuda.set_stream(before)

    def scanning(self) -> AbstractContextManager[None]:
        return self._on(self._scans)

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self._on(self._loads):
            yield
            self._loads.synchronize()

    def fit(self, tile: Tile, queries: int, rows: int) -> Tile:
        return tile

    def launch(self, kernel: Kernel, form: int, tile: Tile, programs: int, *arguments: Any) -> None:
        self._binaries[kernel, form, tile][programs, 1, 1](*arguments, form, *tile, stream=self._scans.cuda_stream)

    def memory(self) -> tuple[int, int]:
        used = torch.cuda.memory_allocated(self.place)
        return used, torch.cuda.mem_get_info(self.place)[0] + torch.cuda.memory_reserved(self.place) - used

    def check(self) -> None:
        """After a kernel's fault, CUDA fails every call in that context, even this one, which waits for nothing."""
        with self.scanning():
            self._scans.query()


class Interpreter:
    """The same kernels, run by NumPy: slowly, for tests on a machine without a GPU."""

    place, slice_terms, capability = torch.device("cpu"), 8_000_000, screen.LEAST_CAPABILITY

    def __init__(self, name: str) -> None:
        self.name = f"cuda:{_index(name, 1)}"

    def load(self, wanted: list[tuple[Kernel, int, Tile]]) -> None:
        """The interpreter runs a kernel's source."""

    def scanning(self) -> AbstractContextManager[None]:
        return nullcontext()

    loading = scanning

    def fit(self, tile: Tile, queries: int, rows: int) -> Tile:
        """An interpreted operation costs mostly a fixed time, so tiles are as large as the job, within the cache."""
        side = min(triton.next_power_of_2(queries), 256)
        return Tile(1, side, min(triton.next_power_of_2(rows), 2**16 // side, 2**14), tile.careful)

    def launch(self, kernel: Kernel, form: int, tile: Tile, programs: int, *arguments: Any) -> None:
        kernel.interpret(programs, *arguments, form, *tile)

    def memory(self) -> tuple[int, int]:
        return psutil.Process().memory_info().rss, psutil.virtual_memory().available

    def check(self) -> None:
        """The host does not fail while its process lives."""
