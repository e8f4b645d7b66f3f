"""Numba's cache never serves a kernel whose source has changed, and the kernels work without it."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

from numba.core.extending import _Intrinsic
from numba.extending import is_jitted

import gausscore_server
from gausscore_server.kernels import jit

DOUBLING = """
import numba
from gausscore_server.kernels.jit import kernel

@kernel(numba.int64)
def double(x):
    return 2 * x

print(double(21))
"""


def test_whatever_a_kernel_inlines_from_another_file_is_part_of_its_cache_key():
    root, origins = Path(gausscore_server.__file__).parent, set()
    for path in root.rglob("*.py"):
        if "kernels.jit import" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            compiled = [each for each in vars(module).values() if is_jitted(each) or isinstance(each, _Intrinsic)]
            own = {Path(importlib.import_module(each.__module__).__file__) for each in compiled}
            assert own <= jit.sources(path)
            origins |= own - {path}
    assert origins


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "doubling.py").write_text(DOUBLING)
    (blocked := tmp_path / "__pycache__").touch()  # a file in the folder's place stops root too
    environment = os.environ | dict.fromkeys(["NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"], str(blocked))
    ended = subprocess.run([sys.executable, tmp_path / "doubling.py"], env=environment, capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert ended.stdout == "42\n"
    assert "set NUMBA_CACHE_DIR" in line


def test_a_cached_kernel_runs_without_the_compilers_set_up_and_a_new_kernel_can_call_it(tmp_path):
    (tmp_path / "doubling.py").write_text(DOUBLING)
    caller = """
import sys
from doubling import double, kernel, numba

print("scipy.linalg" in sys.modules)

@kernel(numba.int64)
def quadruple(x):
    return double(double(x))

print(quadruple(3))
"""
    (tmp_path / "caller.py").write_text(caller)
    subprocess.run([sys.executable, tmp_path / "doubling.py"], check=True)
    for _ in range(2):  # the caller is compiled, and then loaded
        assert subprocess.check_output([sys.executable, tmp_path / "caller.py"]).split() == [b"42", b"False", b"12"]
