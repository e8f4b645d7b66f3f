"""Clients of release 0.1.0 can still talk to today's server.

The image of that release's proto was made in its checkout, by `buf build --exclude-source-info -o FILE`.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from tests.operating import ROOT

RELEASED = Path(__file__).with_name("release_0_1_0.binpb")


def breaking_changes(checkout):
    command = [Path(sys.executable).with_name("buf"), "breaking", checkout, "--against", RELEASED]
    checked = subprocess.run(command, capture_output=True, text=True)
    return checked.returncode, checked.stdout + checked.stderr


def test_the_proto_breaks_nothing_that_was_released():
    assert breaking_changes(ROOT) == (0, "")


def test_the_check_notices_a_renamed_method(tmp_path):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    file = shutil.copytree(ROOT / "proto", tmp_path / "proto") / "gausscore/v1/query_service.proto"
    file.write_text(file.read_text().replace("rpc TopK(", "rpc Best("))
    status, report = breaking_changes(tmp_path)
    assert status and '"TopK"' in report
