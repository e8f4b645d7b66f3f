"""The commands of docs/tutorial-catalogue.md, run as they stand, print the answers that the page shows."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.operating import ROOT, logged
from tests.servers import Server

PAGE = (ROOT / "docs/tutorial-catalogue.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_tutorial_goes_from_npy_files_to_filtered_answers_a_change_and_a_rollback(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "localhost"}

    def run(script):
        return subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, text=True)

    importing, serving, *rest = blocks("sh")
    run(importing)
    with Server(*serving.replace("8080", "0").split()[2:], cwd=tmp_path) as server:
        http_port = logged(server, "listening for HTTP")[0]["http_address"].rpartition(":")[2]
        printed = run("".join(rest).replace("localhost:50051", server.target).replace(":8080", f":{http_port}"))
    answers = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert [answer | {"version": "…"} for answer in answers] == list(map(json.loads, blocks("json")))
    first, changed, broken, restored = (answer["version"] for answer in answers)
    assert restored == changed not in (first, broken)
