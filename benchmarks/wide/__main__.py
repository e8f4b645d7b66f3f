"""Run the chosen cases, and print a row for each case and size."""

import sys
import tempfile
from pathlib import Path

from benchmarks.measure import heading, row
from benchmarks.wide import graphs, items, others
from benchmarks.wide.inputs import SIZES, Inputs
from benchmarks.wide.interfaces import INTERFACES, Interfaces

CASES = [*graphs.CASES, *items.CASES, *others.CASES]


def main(words):
    chosen = [name for name in INTERFACES if name in words] or INTERFACES
    words = [word for word in words if word not in INTERFACES]
    heading("Wide", "Work", "Size", *chosen)
    with tempfile.TemporaryDirectory() as folder, Interfaces(Path(folder)) as interfaces:
        inputs = {size.name: Inputs(size, interfaces) for size in SIZES}
        for work, case in CASES:
            sizes = [size for size in inputs if all(word in f"{work} {size}" for word in words)]
            if sizes and (warm_up := case(inputs["tiny"]).call):  # a first call may import modules or compile kernels
                warm_up(interfaces.client)
            for size in sizes:
                ways = case(inputs[size])
                if any(cells := [interfaces.time(ways, name) for name in chosen]):
                    row(work, size, *cells)


if __name__ == "__main__":
    main(sys.argv[1:])
