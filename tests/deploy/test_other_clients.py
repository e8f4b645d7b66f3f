"""Clients that know nothing of Python: grpcurl as the docs print it, and Node."""

import json
import re
import subprocess

import pytest

from gausscore import Gaussian, Tls
from tests.operating import ROOT
from tests.servers import Server


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_grpcurl(page, target, folder):
    """What a page's grpcurl lines print, and the JSON objects in that."""
    script = "".join(block for block in shell_blocks(page) if "grpcurl" in block).replace("localhost:50051", target)
    printed = subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)
    return printed, [json.loads(each) for each in re.findall(r"^{.*?^}", printed, re.DOTALL | re.MULTILINE)]


def test_the_grpcurl_lines_of_the_rpc_page_work(program, server, tmp_path):
    program("grpcurl")
    printed, (reply,) = run_grpcurl("rpc.md", server.target, tmp_path)
    assert "gausscore.v1.TensorService" in printed.split()
    assert reply["metrics"]["mrr"] == pytest.approx((1 + 1 / 3) / 2)


def test_the_five_minute_guides_secrets_certificate_and_grpcurl_lines_work(program, tmp_path):
    program("grpcurl"), program("openssl")
    blocks = shell_blocks("operations.md")
    subprocess.run(["sh", "-ec", next(block for block in blocks if "openssl" in block)], cwd=tmp_path, check=True)
    settings = dict(line.split("=") for line in (tmp_path / ".env").read_text().split())
    tls = ["--tls-certificate", tmp_path / "tls/certificate.pem", "--tls-key", tmp_path / "tls/key.pem"]
    with Server(*tls, env=settings) as server:
        server.target = server.target.replace("127.0.0.1", "localhost")
        with server.client(token=settings["GAUSSCORE_ADMIN_TOKEN"], tls=Tls(tls[1])) as admin:
            tables = {"entities": Gaussian([[1], [0], [9]], 1.0), "relations": Gaussian([[1]], 2.0)}
            labels = {"entity_labels": ["Kyoto", "Japanese", "Welsh"], "relation_labels": ["language"]}
            admin.put_model("atlas", similarity="kl", **tables, **labels)
        health, models, best = run_grpcurl("operations.md", server.target, tmp_path)[1]
    assert health == {"status": "SERVING"}
    assert [model["name"] for model in models["models"]] == ["atlas"]
    assert best["labels"]["strings"] == ["Japanese", "Kyoto", "Welsh"]


def test_a_node_client_made_from_the_proto_gets_the_worked_answers(program, server, client):
    folder = ROOT / "examples/node"
    if not (folder / "node_modules").is_dir():
        pytest.skip("run `npm install` in examples/node")
    answers = json.loads(subprocess.check_output([program("node"), "client.js", server.target], cwd=folder))
    client.delete_model("numbers")
    # The variances of head − tail equal the relation's, so a score is −|x|² / 4, for x = (0, 0), (1, 0), (−2, −1).
    assert answers["tails"] == ["one", "zero", "three"]
    assert answers["scores"] == pytest.approx([0, -1 / 4, -5 / 4], abs=1e-6)
    # −(|x|² + 2 (√4 − √1)²)
    assert answers["wasserstein"] == pytest.approx([-2, -3, -12], abs=1e-5)
