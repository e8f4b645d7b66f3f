"""How this package compiles with Numba: ahead of use, without the GIL, cached on disk."""

import logging
import pickle
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash
from llvmlite import binding as llvm
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)
_PACKAGE = Path(__file__).parent
# Kernels allocate nothing, so they can do without reference counts, which cost an atomic operation a slice.
# No C code calls them, and a wrapper for that would compile a second copy of each inlined function.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def reads(dtype: Any, dimensions: int = 1) -> Any:
    """The type of a contiguous array argument that a kernel only reads."""
    return numba.types.Array(dtype, dimensions, "C", readonly=True)


def writes(dtype: Any, dimensions: int = 1) -> Any:
    """The type of a contiguous array argument that a kernel fills."""
    return numba.types.Array(dtype, dimensions, "C")


def kernel(*arguments: Any) -> Callable[[Function], Function]:
    """Compile a function now, for these argument types alone, so that nothing compiles while serving."""

    def compile_now(function: Function) -> Function:
        # Numba's cache notices a change only in the file of the cached function, not in what that inlines.
        function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename))
        try:
            compiled = numba.njit(**_OPTIONS)(function)
            compiled._cache = _QuickCache(function)
            compiled.compile(arguments)
            compiled.disable_compile()
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no writable folder, a full disk, a bad file
            compiled = numba.njit([arguments], **_OPTIONS)(function)
            _warn_of_no_cache()
        return cast(Function, compiled)

    return compile_now


class _QuickLoader(CompileResultCacheImpl):  # type: ignore[misc]
    """Loads a kernel's machine code, and parses its bitcode only if another kernel is compiled that calls it.

    Numba would parse it at once, which is most of a load's time, just to learn the name of the entry point.
    """

    def rebuild(self, context: Any, payload: Any) -> Any:
        (name, kind, (machine_code, bitcode)), description, *rest = payload
        stand_in = llvm.parse_assembly(f'@"{description.llvm_cpython_wrapper_name}" = global i8 0').as_bitcode()
        loaded = super().rebuild(context, ((name, kind, (machine_code, stand_in)), description, *rest))
        loaded.library._get_module_for_linking = cache(lambda: llvm.parse_bitcode(bitcode))
        return loaded


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Loads a kernel without first setting up the compiler, which imports SciPy and takes a fifth of a second."""

    _impl_class = _QuickLoader

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # the one part of that set-up that compiled code may link to
        return self._load_overload(signature, context)


@cache
def _warn_of_no_cache() -> None:
    log.warning("Numba's cache cannot be used, so every start compiles the kernels; set NUMBA_CACHE_DIR")


@cache
def _digest(path: Path) -> str:
    return xxhash.xxh32_hexdigest(b"".join(file.read_bytes() for file in sorted(sources(path))))


def sources(path: Path) -> set[Path]:
    """A module's file, and those of the modules in this package that it imports, directly or through others."""
    found, waiting = {path}, [path]
    while waiting:
        waiting += (new := _imports(waiting.pop()) - found)
        found |= new
    return found


@cache
def _imports(path: Path) -> set[Path]:
    lines = re.findall(r"^from gausscore_server\.kernels([\w.]*) import (\([^)]*|.*)", path.read_text("utf-8"), re.M)
    named = [f"{module}.{name}" for module, names in lines for name in ("", *re.findall(r"\w+", names))]
    return {file for name in named if (file := _PACKAGE / f"{name.strip('.').replace('.', '/')}.py").is_file()}


def inline(function: Function) -> Function:
    """Compile a function into each kernel that calls it."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """Compile a function once for the kernels that call it."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


@inline
def is_member(members: Any, value: int) -> bool:
    """Whether a sorted array holds a value, for kernels: Numba's own `searchsorted` needs its allocator."""
    low, high = 0, len(members)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if members[middle] < value else (low, middle)
    return low < len(members) and members[low] == value
