"""Starting PyArrow without pandas, whose import would be a fifth of a short command's time."""

import sys


class _NoPandas:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def start_arrow() -> None:
    """PyArrow imports pandas with its first array, and does not try again if that fails."""
    import pyarrow

    finders = sys.meta_path
    sys.meta_path = [_NoPandas, *finders]
    try:
        pyarrow.array([])
    finally:
        sys.meta_path = finders
