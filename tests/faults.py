"""`gausscore` with faults that a test switches on, by making a file of that name in the folder FAULTS."""

import os
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, __file__]


def _is_on(name):
    return Path(os.environ["FAULTS"], name).exists()


def _before(owner, name, fault):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: fault(*arguments) or original(*arguments))


def _fail_the_device(*_):
    if _is_on("device"):
        raise RuntimeError("an illegal memory access was encountered")


def _disturb_a_scan(scan, *_):
    if _is_on("thread"):
        raise SystemExit  # which ends the thread that raises it
    if _is_on("bug"):
        raise ValueError(f"cannot score {scan.queries}")
    _hold("scan")


def _hold(name):
    """Wait while the fault is on, having said so with a second file."""
    while _is_on(name):
        Path(os.environ["FAULTS"], f"{name}-held").touch()
        time.sleep(0.01)


if __name__ == "__main__":
    from gausscore.__main__ import main
    from gausscore_server.engine.scheduling import cost
    from gausscore_server.engine.store import drafts
    from gausscore_server.kernels.cpu.backend import CpuBackend, CpuScan
    from gausscore_server.models.tensor_file import TensorWriter

    cost._BRIEF_TERMS = -1  # every scan is the compute thread's
    _before(CpuBackend, "check", _fail_the_device)
    _before(CpuScan, "best", _disturb_a_scan)
    _before(CpuScan, "count", _disturb_a_scan)
    _before(drafts, "load_model", lambda *_: _hold("load"))
    _before(TensorWriter, "seal", lambda *_: _hold("seal"))
    _before(TensorWriter, "publish", lambda *_: _hold("publish"))
    main()
