"""The soak, for as long as you like: `python -m tests.soak --seconds 300 [--seed N] [--grpcio oldest]`."""

import argparse
import re
import subprocess
import sys
import tempfile

from tests.soak.soak import ROOT, soak


def requirement(release):
    """pip's name for the oldest or the newest release of grpcio that the client allows, or for a numbered one."""
    if release == "oldest":
        release = re.search(r'^dependencies = .*"grpcio>=([\d.]+)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    return "grpcio" if release == "newest" else f"grpcio=={release}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long the faults go on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grpcio", action="append", help="the callers' release: oldest, newest or a number")
    options = parser.parse_args()
    for release in options.grpcio or [None]:
        with tempfile.TemporaryDirectory() as packages:
            if release:
                install = ["install", "--quiet", "--no-deps", "--target", packages, requirement(release)]
                subprocess.run([sys.executable, "-m", "pip", *install], check=True)
            for kind, summary in soak(options.seconds, options.seed, packages).items():
                writes = sum(len(summary[each]) for each in ("updated", "kept", "deleted"))
                print(
                    f"{kind} on grpcio {summary['grpcio']}: calls {summary['outcomes']}; all {writes} acknowledged"
                    f" writes survived; the latest call ended {summary['latest']:.2f} s after its deadline",
                    flush=True,
                )


main()
