"""Run the suites named, or all, each in a process of its own, and print their tables in Markdown."""

import os
import subprocess
import sys

SUITES = ["exact", "screened", "stateless", "online", "training", "wide", "memory", "sharded"]
# Without these, PyKEEN spends most of its time on page faults.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "2000000000"}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"there is no suite {', '.join(unknown)}; the suites are {', '.join(SUITES)}")
    runs = [
        subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], env=os.environ | MALLOC)
        for suite in sys.argv[1:] or SUITES
    ]
    sys.exit(max(abs(run.returncode) for run in runs))
