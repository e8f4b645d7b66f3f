"""Compile the training kernels for one architecture, which needs no GPU, and print a line of JSON on each.

python tests/kernels/cuda/disassemble_training.py 90
"""

import json
import re
import sys

from disassemble import dump, inner_loop
from triton.backends.compiler import GPUTarget

from gausscore_server.kernels.cuda.training.launches import VARIANTS

if __name__ == "__main__":
    for kernel, form, tile in VARIANTS:
        listing = dump(kernel.compile(form, tile, GPUTarget("cuda", int(sys.argv[1]), 32)))
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
        loop = inner_loop(listing) if kernel.name in ("score", "by_queries", "by_negatives") else []
        sizes = {"registers": registers, "stack_bytes": stack, "loop_length": len(loop)}
        operations = {
            "loop_operations": sorted({name.split(".")[0] for name in loop}),
            "atomics": re.findall(r"\b(?:ATOM[GS]?|REDG?)\.\S+", listing),
        }
        print(json.dumps({"kernel": kernel.name, "form": form, "tile": tile, **sizes, **operations}))
