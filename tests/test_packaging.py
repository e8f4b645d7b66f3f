"""The wheel, installed with the client's dependencies alone. `deploy/check.sh` makes real installs with pip."""

import importlib
import os
import shlex
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.operating import ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel's contents, and links to the packages that the client needs."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        wheel.extractall(folder)
    (folder / "google").mkdir()
    for name in ("grpc", "numpy", "google.protobuf", "google._upb", "typing_extensions"):
        module = importlib.import_module(name)
        source = Path(*module.__path__) if hasattr(module, "__path__") else Path(module.__file__)
        folder.joinpath(*name.split(".")[:-1], source.name).symlink_to(source)
    return folder


def run(site, *arguments):
    """Run Python outside the checkout, with no package but those in `site`."""
    command, environment = [sys.executable, "-S", *arguments], os.environ | {"PYTHONPATH": str(site)}
    return subprocess.run(command, capture_output=True, text=True, cwd=site.parent, env=environment)


def advice(text):
    return shlex.split(text.rpartition("is missing): ")[2])


INSTALL = [sys.executable, "-m", "pip", "install", "gausscore[server]"]


def test_the_wheel_has_every_proto_file_beside_its_stub(site):
    expected = {path.relative_to(ROOT / "proto") for path in (ROOT / "proto").rglob("*.proto")}
    assert {path.relative_to(site) for path in (site / "gausscore").rglob("*.proto")} == expected != set()
    assert all((site / path).with_name(f"{path.stem}_pb2.py").exists() for path in expected)


def test_the_client_imports_nothing_of_the_server_extra():
    script = "import sys, gausscore; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "grpc" in loaded
    assert not loaded & {"gausscore_server", "ml_dtypes", "numba", "psutil", "rich", "torch", "typer"}


def test_the_version_and_the_help_need_no_extra(site):
    version, usage = (run(site, "-m", "gausscore", option) for option in ("--version", "--help"))
    assert (version.returncode, version.stdout) == (0, f"gausscore {metadata.version('gausscore')}\n")
    assert (usage.returncode, usage.stdout[:16], advice(usage.stdout)) == (0, "Usage: gausscore", INSTALL)


def test_a_command_says_in_one_line_what_to_install(site):
    ended = run(site, "-m", "gausscore", "demo")
    (line,) = ended.stderr.splitlines()
    assert (ended.returncode, advice(line)) == (1, INSTALL)


def test_importing_the_server_says_what_to_install(site):
    last = run(site, "-c", "import gausscore_server; gausscore_server.embedded()").stderr.splitlines()[-1]
    assert last.startswith("ModuleNotFoundError: gausscore_server needs the server extra")
    assert advice(last) == INSTALL
