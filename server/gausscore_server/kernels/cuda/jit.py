"""How this package compiles with Triton: ahead of use, for declared types, with no contraction.

Triton's usual launch picks a binary by the values and alignments of its arguments, and compiles when it
meets new ones. Here a launch goes straight to a binary that assumes only what its parameters' types say.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

Function = TypeVar("Function", bound=Callable[..., Any])

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
WARPS = 4
ALIGNMENT = tl.constexpr(16)  # bytes, for the widest load

FloatPointer: Any = tl.pointer_type(tl.float32)
IntPointer: Any = tl.pointer_type(tl.int64)
WordPointer: Any = tl.pointer_type(tl.int32)
BytePointer: Any = tl.pointer_type(tl.int8)
"""To a multiple of ALIGNMENT, so that operands reach the tensor cores by asynchronous copies."""

_interpreter = threading.Lock()  # it keeps the running program's state in globals


class Tile(NamedTuple):
    """The pairs that one program scores, as a tensor of this shape. Rows run along its first and last axes.

    Triton assigns threads from the last axis, so each holds `layers` rows, and whichever queries
    are left once the lanes have their threads. All its operands then come straight from memory to registers.
    """

    layers: int
    queries: int
    lanes: int
    careful: bool = True  # whether it takes queries of group 1, whose steps need many more registers

    @property
    def rows(self) -> int:
        return self.layers * self.lanes

    def programs(self, queries: int, rows: int) -> int:
        """How many tiles cover a job."""
        return -(-queries // self.queries) * -(-rows // self.rows)


def inline(function: Function) -> Function:
    """Compile a function into each kernel that calls it.

    The interpreter runs plain functions just as well, and would spend a millisecond on entering a wrapped one.
    """
    return function if INTERPRETED else cast(Function, triton.jit(function))


@inline
def loop_bound(count: tl.tensor) -> tl.tensor:
    """For `range`: only a `for` loop is pipelined, and Triton 3.6 cannot interpret one over a tensor."""
    if INTERPRETED:
        return count.handle.data.item()
    else:
        return count


class Kernel:
    """A kernel whose parameters are annotated with their types, and end with a form and the fields of a tile."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.name = function.__name__
        self._function = triton.jit(function)
        self._types = {parameter.name: parameter.annotation for parameter in triton.JITFunction(function).params}

    def compile(self, form: int, tile: Tile, target: Any) -> Any:
        """The binary for a GPU architecture, from Triton's disk cache if it is there."""
        constants = dict(zip(list(self._types)[-1 - len(tile) :], (form, *tile), strict=True))
        hint = [["tt.divisibility", ALIGNMENT.value]]
        aligned = {(place,): hint for place, declared in enumerate(self._types.values()) if declared == "*i8"}
        source = ASTSource(self._function, self._types, constants, aligned)
        return triton.compile(source, target, {"num_warps": WARPS, "enable_fp_fusion": False})

    def interpret(self, programs: int, *arguments: Any) -> None:
        """Run on the CPU. The interpreter takes any argument, so this checks that a binary could take them too."""
        for (name, declared), argument in zip(self._types.items(), arguments, strict=True):
            if declared != "constexpr" and not _fits(argument, declared):
                raise TypeError(f"{self.name} takes {name} as {declared}, not {argument!r}")
        with _interpreter, np.errstate(all="ignore"):  # a GPU overflows silently
            self._function[(programs,)](*arguments)


def _fits(argument: Any, declared: str) -> bool:
    if declared.startswith("*"):
        return bool(mangle_type(argument) == declared and argument.is_contiguous())
    if declared.startswith("fp"):
        return type(argument) is float
    return type(argument) is int and argument.bit_length() < int(declared[1:])
