"""Run the suites named, or all, each in a process of its own, and print their tables in Markdown."""

import os
import subprocess
import sys

from benchmarks import MALLOC

SUITES = [
    "exact",
    "triples",
    "screened",
    "search",
    "recall",
    "stateless",
    "lists",
    "online",
    "live",
    "journal",
    "training",
    "trainer",
    "files",
    "predict",
    "uncertainty",
    "wide",
    "memory",
    "limits",
    "sharded",
    "gpu",
]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"there is no suite {', '.join(unknown)}; the suites are {', '.join(SUITES)}")
    runs = [
        subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], env=os.environ | MALLOC)
        for suite in sys.argv[1:] or SUITES
    ]
    sys.exit(max(abs(run.returncode) for run in runs))
