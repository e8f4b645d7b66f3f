import os
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def program():
    """The path of an outside program, without which the test is skipped."""

    def find(name):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")

    return find
