"""The screen's integer product against NumPy's, with each set of instructions that it is written for."""

import os
import subprocess
import sys

import pytest
from numba.core.codegen import get_host_cpu_features

SCRIPT = """
import numba, numpy as np
from gausscore_server.kernels.cpu.products import BLOCK, CODE_BIAS, block_at, multiply

@numba.njit
def products(codes, weights, which, dots):
    multiply(codes, 1, weights, block_at(which, 0), BLOCK, dots, np.bool_(False))

random = np.random.default_rng(0)
codes = random.choice([-127, 127, 5], (2, 3, 32, 4))
pairs = random.choice(np.array([[64, 64], [-64, -64], [127, -127], [1, 127], [-127, -1]], np.int8), (4, 6))
weights = pairs.reshape(4, 12)
packed = np.hstack([weights.view(np.int32), -CODE_BIAS * weights.sum(1, np.int32, keepdims=True)])
dots = np.zeros((BLOCK, 32), np.float32)
products((codes + CODE_BIAS).astype(np.uint8).reshape(2, 3, 128), packed, np.arange(4), dots.ravel())
assert (dots == weights[:BLOCK].astype(int) @ codes[1].swapaxes(1, 2).reshape(12, 32)).all()
"""


@pytest.mark.parametrize("features", ["+sse2", "+avx2", "+avx2,+avxvnni", "+avx2,+avx512f,+avx512bw"])
def test_the_largest_codes_and_weights_are_multiplied_exactly(features):
    if not set(features.split(",")) <= set(get_host_cpu_features().split(",")):
        pytest.skip("this CPU lacks those instructions")
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | target, check=True)
