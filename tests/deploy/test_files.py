"""The image, Compose and Kubernetes files pass their checkers, and agree with the server."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.operating import ROOT, serve_options

DEPLOY = ROOT / "deploy"


def test_the_dockerfile_passes_hadolint(program):
    assert subprocess.run([program("hadolint"), ROOT / "Dockerfile"]).returncode == 0


def test_every_variable_that_is_set_is_one_that_the_server_reads():
    text = "".join(path.read_text() for path in [ROOT / "Dockerfile", *DEPLOY.rglob("*.yaml")])
    used = set(re.findall(r"GAUSSCORE_\w+", text))
    assert "GAUSSCORE_HOST" in used
    assert used <= {option.envvar for option in serve_options()}


def test_compose_opens_a_port_to_other_machines_only_with_tls(program):
    def services(*files):
        secrets = dict.fromkeys(["GAUSSCORE_QUERY_TOKEN", "GAUSSCORE_ADMIN_TOKEN", "GRAFANA_PASSWORD"], "secret")
        command = [program("docker-compose"), *(f"--file={name}" for name in files), "config", "--format=json"]
        return json.loads(subprocess.check_output(command, cwd=DEPLOY, env=os.environ | secrets))["services"]

    def public(found):
        return [port["target"] for each in found.values() for port in each["ports"] if "host_ip" not in port]

    assert public(services("compose.yaml", "compose.gpu.yaml")) == []
    assert public(secured := services("compose.yaml", "compose.tls.yaml")) == [50051]
    assert "GAUSSCORE_TLS_KEY" in secured["gausscore"]["environment"]


@pytest.mark.parametrize(("folder", "tag"), [("base", "cpu"), ("overlays/gpu", "cuda")])
def test_kustomize_builds_pods_that_are_probed_selected_and_given_time_to_drain(program, tmp_path, folder, tag):
    resources, tls = (os.path.relpath(DEPLOY / "kubernetes" / each, tmp_path) for each in (folder, "components/tls"))
    Path(tmp_path, "kustomization.yaml").write_text(json.dumps({"resources": [resources], "components": [tls]}))
    built = list(yaml.safe_load_all(subprocess.check_output([program("kustomize"), "build", tmp_path])))
    specs = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in built}
    template = specs["Deployment", "gausscore"]["template"]
    pod, labels = template["spec"], template["metadata"]["labels"]
    (container,) = pod["containers"]

    assert container["image"] == f"gausscore:{tag}"
    assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (tag == "cuda")
    assert specs["Service", "gausscore-headless"]["selector"] == specs["Service", "gausscore"]["selector"] == labels
    assert specs["PodDisruptionBudget", "gausscore"]["selector"]["matchLabels"] == labels
    assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in pod["volumes"]}
    (port,) = {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")}
    assert f"GAUSSCORE_HEALTH_PORT={port}" in (ROOT / "Dockerfile").read_text()
    (grace,) = (option.default for option in serve_options() if option.name == "grace_seconds")
    assert pod["terminationGracePeriodSeconds"] > grace + container["lifecycle"]["preStop"]["sleep"]["seconds"]


def test_the_sharded_overlay_has_a_pod_for_each_node_and_opens_only_the_services_ports(program):
    output = subprocess.check_output([program("kustomize"), "build", DEPLOY / "kubernetes/overlays/sharded"])
    built = {each["kind"]: each for each in yaml.safe_load_all(output)}
    leader, followers, policy = (built[kind]["spec"] for kind in ("Deployment", "StatefulSet", "NetworkPolicy"))
    assert "HorizontalPodAutoscaler" not in built
    assert leader["replicas"] == followers["ordinals"]["start"] == 1
    assert 1 + followers["replicas"] == int(built["ConfigMap"]["data"]["PET_NNODES"])

    fenced, (ranks, anyone) = policy["podSelector"], policy["ingress"]
    assert ranks == {"from": [{"podSelector": fenced}]}
    for workload in (leader, followers):
        assert fenced["matchLabels"].items() <= workload["template"]["metadata"]["labels"].items()
    ports = leader["template"]["spec"]["containers"][0]["ports"]
    assert [each["port"] for each in anyone["ports"]] == [each["name"] for each in ports]
