"""The CPU's kernel that scores the codes of the clusters' centres. `screen` then reads the chosen clusters."""

import numpy as np
from numba import float32

from gausscore_server.kernels.cpu.memory import stack
from gausscore_server.kernels.cpu.products import BLOCK, block_at, multiply
from gausscore_server.kernels.cpu.scans import IDS
from gausscore_server.kernels.cpu.screen import OPERANDS, Operands, score_bound
from gausscore_server.kernels.cpu.vector import LANES, load, store
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import kernel, writes
from gausscore_server.kernels.screen import LOWER, UPPER

_DOTS = BLOCK * LANES


@kernel(OPERANDS, IDS, writes(float32, 2))
def estimate_scores(operands: Operands, which: Ints, scores: Floats) -> None:
    """The middle of the bounds on the scores of the queries `which` with every slot."""
    head, rest, dots = operands.head, operands.rest, stack(np.float32, _DOTS)
    for block in range(0, len(which), BLOCK):
        for tile in range(len(head)):
            multiply(head, tile, operands.head_weights, block_at(which, block), np.int64(BLOCK), dots, np.bool_(False))
            multiply(rest, tile, operands.rest_weights, block_at(which, block), np.int64(BLOCK), dots, np.bool_(True))
            for i, q in enumerate(which[block : block + BLOCK]):
                lower = score_bound(operands, tile, q, load(dots, i * LANES), np.int64(LOWER))
                upper = score_bound(operands, tile, q, load(dots, i * LANES), np.int64(UPPER))
                store(scores, (block + i) * scores.shape[1] + tile * LANES, (lower + upper) * 0.5)
