"""The dashboard and the alerts, against a live server and a real Prometheus."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

import gausscore
from tests.operating import ROOT, contents, eventually

PROMETHEUS = ROOT / "deploy" / "prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/gausscore.json").read_text())
PANELS = [
    target["expr"].replace("$__rate_interval", "1m") for each in DASHBOARD["panels"] for target in each["targets"]
]
(GROUP,) = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}


@pytest.fixture
def ask(client):
    """Makes one call that is answered, and one that fails."""
    model = client.put_model("monitored", **contents())

    def ask():
        model.top_k(heads=[0], relations=[0], k=3)
        with pytest.raises(gausscore.InvalidArgument):
            model.score(0, 0, 99)

    yield ask
    client.delete_model("monitored")


def test_queries_name_only_metrics_and_labels_that_a_server_has(server, ask):
    ask()
    samples, queries = server.scrape(), " ".join([*PANELS, *ALERTS.values()])
    assert set(re.findall(r"\b(?:gausscore|process)_\w+", queries)) <= {sample.name for sample in samples}
    labels = {name for sample in samples for name in sample.labels} | {"job", "instance"}
    grouped = ",".join(re.findall(r"(?:by|without|on) \(([^)]*)\)", queries)).replace(" ", "").split(",")
    assert {*grouped, *re.findall(r'(\w+)(?:=~|!=|=)"', queries)} <= labels


def test_every_alert_fires_on_its_trouble(program, tmp_path):
    assert subprocess.run([program("promtool"), "check", "config", PROMETHEUS / "prometheus.yml"]).returncode == 0
    bucket = 'gausscore_queue_duration_seconds_bucket{method="TopK",le="%s"}'
    series = {
        'up{job="gausscore"}': "0x20",
        "gausscore_alive": "0x20",
        "gausscore_ready": "0x20",
        'gausscore_calls_total{status="INTERNAL"}': "0+1x20",
        'gausscore_calls_total{status="RESOURCE_EXHAUSTED"}': "0+1x20",
        bucket % "0.5": "0x20",
        bucket % "+Inf": "0+1x20",
        'gausscore_device_memory_bytes{state="free"}': "5x20",
        'gausscore_device_memory_bytes{state="used"}': "95x20",
        "gausscore_model_file_problems": "1x20",
        'gausscore_model_info{model="m",version="1"}': "1x20",
        'gausscore_model_info{model="m",version="2"}': "1x20",
    }
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in ALERTS]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m", "exp_samples": firing}
    given = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": given, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(PROMETHEUS / "alerts.yml")], "tests": [case]}))
    assert subprocess.run([program("promtool"), "test", "rules", tmp_path / "test.yml"]).returncode == 0


def test_prometheus_fills_every_panel_and_raises_no_alert_on_a_sound_server(program, server, ask, tmp_path):
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config |= {"global": {"scrape_interval": "500ms"}, "rule_files": [str(PROMETHEUS / "alerts.yml")]}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.metrics_port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def query(expression):
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            return json.load(connection.getresponse())["data"]["result"]

    def scraped_under_load():
        ask()
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):  # it is still starting
            return query("count_over_time(gausscore_ready[1m]) > 2")

    options = [f"--web.listen-address={address}", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([program("prometheus"), *options], cwd=tmp_path) as prometheus:
        try:
            eventually(scraped_under_load, 60)
            assert [expression for expression in PANELS if not query(expression)] == []
            assert {name for name, expression in ALERTS.items() if query(expression)} <= {
                "GausscoreMemoryLow",  # these two depend on the machine
                "GausscoreSlowQueue",
            }
        finally:
            prometheus.kill()
