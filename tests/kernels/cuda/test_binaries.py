"""What Triton makes of the kernels for real GPUs, read from the binaries that a launch would use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED

scans = pytest.importorskip("gausscore_server.kernels.cuda.scans")
device = pytest.importorskip("gausscore_server.kernels.cuda.device")


def compile_all(capability):
    command = [sys.executable, Path(__file__).with_name("disassemble.py"), str(capability)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize("capability", [75, 80, 90], ids="sm_{}".format)
def test_every_variant_compiles_to_exact_unspecialised_and_tight_code(capability):
    binaries = compile_all(capability)
    assert len(binaries) == len(device.variants(capability))
    for binary in binaries:
        # The assembler may fuse an addition or a product only where it names no rounding.
        exact = {f"{name}.rn.f32" for name in ("add", "sub", "mul", "fma", "sqrt")}
        quotient = "div.rn.f32" if binary["kernel"] == "prepare" else "rcp.approx.ftz.f32"
        assert set(binary["float_arithmetic"]) <= exact | {quotient}, binary
        assert binary["kernel"] != "prepare" or "fma.rn.f32" not in binary["float_arithmetic"]  # as on every CPU
        if binary["kernel"] == "mark":
            # Asynchronous copies feed the tensor cores, and nothing spills.
            assert {"IMMA", "IGMMA"} & set(binary["loop_operations"]), binary
            assert "LDGSTS" in binary["loop_operations"], binary
            assert binary["stack_bytes"] <= 64, binary
            continue
        assert not binary["assumes_alignment"], binary
        assert binary["loop_length"] or binary["kernel"] in ("count_each", "prepare"), binary  # they score nothing
        # No spills, no shared memory and no barriers in the loop over dimensions.
        assert not {"LDL", "STL", "LDS", "STS", "BAR"} & set(binary["loop_operations"]), binary
        assert binary["stack_bytes"] <= 512, binary  # a few values may wait there from one span to the next
        if binary["tile"] == list(scans.WIDE):
            terms = 4 * 32  # a quad of each of a thread's pairs
            assert binary["loop_length"] / terms < {WEIGHTED: 6, FRACTION: 7, DISTANCE: 7}[binary["form"]], binary


def test_a_form_that_the_kernels_do_not_know_does_not_compile():
    code = """
from triton.backends.compiler import GPUTarget
from gausscore_server.kernels.cuda import scans
scans.score_pairs.compile(3, scans.PAIRS, GPUTarget("cuda", 80, 32))
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    ended = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "CompileTimeAssertionFailure" in ended.stderr
