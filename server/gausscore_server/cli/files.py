"""Checking a command's input files before it starts any long work."""

from collections.abc import Iterable
from pathlib import Path

from gausscore.errors import InvalidArgument


def check_paths(inputs: Iterable[Path | None]) -> None:
    """Fail now, and not after a long load or run, if an input is missing."""
    for path in filter(None, inputs):
        if not path.exists() or path.is_dir():
            raise InvalidArgument(f"{path} is a folder, not a file" if path.exists() else f"there is no file {path}")
