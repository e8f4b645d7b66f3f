"""What the base install relies on. `deploy/check.sh` makes real installs."""

import subprocess
import sys

import pytest


def run(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_the_client_imports_nothing_of_the_server_extra():
    loaded = set(run("import sys, gausscore; print(*sys.modules)").stdout.split())
    assert "grpc" in loaded
    assert not loaded & {"gausscore_server", "ml_dtypes", "numba", "psutil", "rich", "torch", "typer"}


@pytest.mark.parametrize("missing", ["typer", "uvloop"])
def test_a_command_without_the_server_extra_says_what_to_install(missing):
    ended = run(f"""
import sys
from gausscore.__main__ import main
sys.modules[{missing!r}], sys.argv[1:] = None, ["serve", "--port=0", "--metrics-port=0"]
main()""")
    assert ended.returncode == 1
    assert ended.stderr.endswith(f'needs the server extra ({missing} is missing): pip install ".[server]"\n')
