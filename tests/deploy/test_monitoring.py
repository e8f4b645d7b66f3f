"""The dashboard and the alerts, against a live server and a real Prometheus."""

import contextlib
import http.client
import json
import re
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

import gausscore
from tests import faults
from tests.operating import ROOT, contents, eventually
from tests.ports import reserved_port
from tests.servers import Server

PROMETHEUS = ROOT / "deploy" / "prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/gausscore.json").read_text())
PANELS = [
    target["expr"].replace("$__rate_interval", "1m") for each in DASHBOARD["panels"] for target in each["targets"]
]
(GROUP,) = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in GROUP["rules"]}


@pytest.fixture(scope="module")
def ask(server, client):
    """Makes one call that is answered, and one that fails. The model is large enough to have its recall measured."""
    model = client.put_model("monitored", **contents(40_000))

    def ask():
        model.top_k(heads=range(8), relations=[0], k=3, recall=0.9)
        with pytest.raises(gausscore.InvalidArgument):
            model.score(0, 9, 0)

    eventually(lambda: ask() or server.metric("gausscore_recall_target", model="monitored"), 200)
    yield ask
    client.delete_model("monitored")


def test_queries_name_only_metrics_and_labels_that_a_server_has(server, ask):
    ask()
    samples, queries = server.scrape(), " ".join([*PANELS, *ALERTS.values()])
    assert set(re.findall(r"\b(?:gausscore|process)_\w+", queries)) <= {sample.name for sample in samples}
    labels = {name for sample in samples for name in sample.labels} | {"job", "instance"}
    grouped = ",".join(re.findall(r"(?:by|without|on) \(([^)]*)\)", queries)).replace(" ", "").split(",")
    assert {*grouped, *re.findall(r'(\w+)(?:=~|!=|=)"', queries)} <= labels


def assert_firing(program, folder, series, minute, alerts):
    """Have Prometheus evaluate the rules on series with a sample a minute, and check which alerts then fire."""
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
    asked = f'group by (alertname) (ALERTS{{alertstate="firing",alertname=~"{"|".join(alerts or ALERTS)}"}})'
    given = [{"series": name, "values": values} for name, values in series.items()]
    check = {"expr": asked, "eval_time": f"{minute}m", "exp_samples": firing}
    case = {"interval": "1m", "input_series": given, "promql_expr_test": [check]}
    (folder / "test.yml").write_text(yaml.dump({"rule_files": [str(PROMETHEUS / "alerts.yml")], "tests": [case]}))
    assert subprocess.run([program("promtool"), "test", "rules", folder / "test.yml"]).returncode == 0


def by_series(samples):
    """Samples as Prometheus names them, given that it scrapes one instance."""
    named = {}
    for sample in samples:
        labels = {"job": "gausscore", "instance": "one", **sample.labels}
        named[f"{sample.name}{{{','.join(f'{name}={json.dumps(labels[name])}' for name in sorted(labels))}}}"] = (
            sample.value
        )
    return named


@pytest.fixture(scope="module")
def first_error(tmp_path_factory):
    """A real server's counters of calls, before and after its first INTERNAL error."""
    folder = tmp_path_factory.mktemp("faults")
    with Server(command=faults.COMMAND, env={"FAULTS": str(folder)}) as server, server.client() as client:
        model, scrapes = client.put_model("m", **contents()), [server.scrape()]
        (folder / "bug").touch()
        with pytest.raises(gausscore.Internal):
            model.top_k(heads=[0], relations=[0], k=1)
        scrapes.append(server.scrape())
    return [by_series(each for each in scrape if each.name == "gausscore_calls_total") for scrape in scrapes]


def test_the_counter_of_every_status_exists_before_its_first_call(first_error):
    before, after = first_error
    assert before.keys() == after.keys()
    (changed,) = (name for name in after if after[name] != before[name])
    assert 'status="INTERNAL"' in changed and (before[changed], after[changed]) == (0, 1)


@pytest.mark.parametrize(("clean_minutes", "minute", "fires"), [(10, 12, True), (10, 20, False), (0, 2, True)])
def test_the_first_internal_error_raises_its_alert_even_before_the_first_scrape(
    program, tmp_path, first_error, clean_minutes, minute, fires
):
    before, after = first_error
    series = {
        name: " ".join([f"{before[name]:g}" if name in before else "_"] * clean_minutes + [f"{value:g}x20"])
        for name, value in after.items()
    }
    series |= {'process_start_time_seconds{job="gausscore",instance="one"}': "0x30", 'up{job="gausscore"}': "1x30"}
    assert_firing(program, tmp_path, series, minute, ["GausscoreInternalErrors"] if fires else [])


def test_every_alert_fires_on_its_trouble_in_one_replica_of_two(program, server, ask, tmp_path):
    assert subprocess.run([program("promtool"), "check", "config", PROMETHEUS / "prometheus.yml"]).returncode == 0
    ask()
    troubles = {  # patterns of series that a server emits, and the values to give them
        r"gausscore_(alive|ready)\{": "0x20",
        r"process_start_time_seconds": "0+60x20",
        r'gausscore_calls_total.*"TopK".*"(INTERNAL|RESOURCE_EXHAUSTED)"': "0+1x20",
        r'gausscore_queue_duration_seconds_bucket.*le="0.5".*"TopK"': "0x20",
        r'gausscore_queue_duration_seconds_bucket.*le="\+Inf".*"TopK"': "0+1x20",
        r'gausscore_device_memory_bytes.*"free"': "5x20",
        r'gausscore_device_memory_bytes.*"used"': "95x20",
        r'gausscore_recall\{.*"monitored"': "0.95x20",
        r'gausscore_recall_target.*"monitored"': "0.99x20",
        r'gausscore_recall_queries_total.*"checked"': "0+1x20",
        r"gausscore_model_file_problems": "1x20",
        r'gausscore_journal_folds_total.*"failed"': "0+1x20",
        r'gausscore_model_info.*"monitored"': "1x20",
    }
    emitted = by_series(server.scrape())
    series = {name: values for pattern, values in troubles.items() for name in emitted if re.match(pattern, name)}
    for name in list(series):  # a sound replica, busy enough to hide the other in a sum
        if re.search("calls_total.*INTERNAL|_bucket|model_info", name):
            sound = name.replace('"one"', '"two"').replace("INTERNAL", "OK").replace('version="', 'version="other')
            series[sound.replace('le="0.5"', 'le="0.1"')] = "1+1000x20"
    assert_firing(program, tmp_path, series | {'up{job="gausscore"}': "0x20"}, 20, list(ALERTS))


def test_prometheus_fills_every_panel_and_raises_no_alert_on_a_sound_server(program, server, ask, tmp_path):
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(PROMETHEUS / "alerts.yml")]}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.metrics_port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{reserved_port()}"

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
            eventually(scraped_under_load, 200)
            eventually(lambda: scraped_under_load() and all(map(query, PANELS)), 200)
            assert {name for name, expression in ALERTS.items() if query(expression)} <= {
                "GausscoreMemoryLow",  # these two depend on the machine
                "GausscoreSlowQueue",
            }
        finally:
            prometheus.kill()
