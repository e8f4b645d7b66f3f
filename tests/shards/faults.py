"""`gausscore`, where rank N runs out of memory while the folder FAULTS has a file "memory-N", or waits for "hold-N"."""

import os
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, __file__]


def _disturbed(function):
    memory, hold = (Path(os.environ["FAULTS"], f"{name}-{os.environ['RANK']}") for name in ("memory", "hold"))

    def call(*arguments):
        if memory.exists():
            raise MemoryError
        while hold.exists():
            hold.with_suffix(".held").touch()
            time.sleep(0.01)
        return function(*arguments)

    return call


if __name__ == "__main__":
    from gausscore.__main__ import main
    from gausscore_server.kernels.cpu.backend import CpuBackend, CpuScan

    CpuBackend.allocate = staticmethod(_disturbed(CpuBackend.allocate))
    CpuScan.count = _disturbed(CpuScan.count)
    main()
