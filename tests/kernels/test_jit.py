"""What keeps Numba's cache from serving a kernel whose source has changed."""

import importlib
from pathlib import Path

from numba.core.extending import _Intrinsic
from numba.extending import is_jitted

import gausscore_server
from gausscore_server.kernels import jit


def test_whatever_a_kernel_inlines_from_another_file_is_part_of_its_cache_key():
    root, origins = Path(gausscore_server.__file__).parent, set()
    for path in root.rglob("*.py"):
        if "kernels.jit import" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            compiled = [each for each in vars(module).values() if is_jitted(each) or isinstance(each, _Intrinsic)]
            own = {Path(importlib.import_module(each.__module__).__file__) for each in compiled}
            assert own <= jit.sources(path)
            origins |= own - {path}
    assert origins
