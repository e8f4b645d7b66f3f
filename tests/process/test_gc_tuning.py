"""The garbage collector's settings, in a process of their own."""

import subprocess
import sys

PROGRAM = """
import gc
from numba.core.compiler_lock import global_compiler_lock
from gausscore_server.process import gc_tuning

gc_tuning.settle()
kept = [[] for _ in range(50_000)]
gc.collect()
print(len(gc.get_objects()) >= len(kept))
with global_compiler_lock:
    gc.collect()
print(len(gc.get_objects()) >= len(kept))
"""


def test_only_objects_that_outlive_a_collection_during_a_compilation_are_no_longer_scanned():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split() == ["True", "False"]
