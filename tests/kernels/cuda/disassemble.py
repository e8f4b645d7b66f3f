"""Compile every CUDA kernel for one architecture, which needs no GPU, and print a line of JSON on each.

python tests/kernels/cuda/disassemble.py 90
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import triton
from triton.backends.compiler import GPUTarget

from gausscore_server.kernels.cuda.device import variants


def dump(binary):
    with NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def inner_loop(listing):
    """The operations of the shortest loop that loads quads or runs on tensor cores."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", listing)]
    jumps = [(int(text.split()[-1], 16), at) for at, text in code if text.startswith("BRA")]
    loops = [[text.split()[0] for at, text in code if start <= at <= end] for start, end in jumps]
    wanted = [loop for loop in loops if any(name.startswith(("LDG.E.128", "IMMA", "IGMMA")) for name in loop)]
    return min(wanted, key=len, default=[])


def describe(binary):
    listing = dump(binary)
    loop = inner_loop(listing)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    return {
        "registers": registers,
        "stack_bytes": stack,
        "loop_length": len(loop),
        "loop_operations": sorted({name.split(".")[0] for name in loop}),
        "float_arithmetic": sorted(set(re.findall(r"\b(?:add|sub|mul|fma|div|rcp|sqrt)\S*\.f32", binary.asm["ptx"]))),
        "assumes_alignment": "tt.divisibility" in binary.asm["ttir"],
    }


if __name__ == "__main__":
    for kernel, form, tile in variants(int(sys.argv[1])):
        binary = kernel.compile(form, tile, GPUTarget("cuda", int(sys.argv[1]), 32))
        print(json.dumps({"kernel": kernel.name, "form": form, "tile": tile, **describe(binary)}))
