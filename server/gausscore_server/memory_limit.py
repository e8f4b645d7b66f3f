"""The memory that this process may use: the machine's, or less within a container."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# For cgroup versions 2 and 1: the mount, the files of the limit and the use, and the prefix of totals in memory.stat.
_LAYOUTS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Memory(NamedTuple):
    total: int
    available: int


def memory(root: Path = Path("/")) -> Memory:
    """Bytes under the tightest limit. Cached files count as available, since the kernel drops them on demand."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *_groups(root)]
    return Memory(min(each.total for each in bounds), min(each.available for each in bounds))


def _groups(root: Path) -> Iterator[Memory]:
    """The limits of this process's control group and those above it. A container may see only the topmost."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _LAYOUTS:
            continue
        mount, limit_file, use_file, prefix = _LAYOUTS[controller]
        group = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # the group is not mounted here, or its limit is "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                yield Memory(limit, max(0, limit - used + cached))
