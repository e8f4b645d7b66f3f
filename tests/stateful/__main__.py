"""The stateful test, for as long as you like: `python -m tests.stateful --kills 100 [--seed N] [--shards N]`."""

import argparse
import tempfile
from pathlib import Path

from tests.stateful.machine import run

parser = argparse.ArgumentParser(prog="python -m tests.stateful", description=__doc__)
parser.add_argument("--kills", type=int, default=100)
parser.add_argument("--writes", type=int, default=30, help="how many checked writes come before each kill")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--shards", type=int, default=1, help="more than 1 runs the server under torchrun")
with tempfile.TemporaryDirectory() as folder:
    print("Nothing was lost:", run(Path(folder), **vars(parser.parse_args())))
