"""docs/operations.md leaves out no setting, metric or alert."""

import re

from tests.operating import ROOT, serve_options

MANUAL = (ROOT / "docs/operations.md").read_text()
ROWS = {row[0].strip("` "): row for row in (line.split("|")[1:] for line in MANUAL.splitlines() if line[:3] == "| `")}


def test_it_has_every_setting_and_no_other():
    options = {option.opts[0] for option in serve_options()} - {"models_dir"}
    assert {name for name in ROWS if name.startswith("--")} == options


def test_it_has_the_default_of_every_setting_that_is_a_small_number():
    for option in serve_options():
        if type(option.default) in (int, float) and option.default < 1e6:
            assert ROWS[option.opts[0]][1].strip().replace(",", "") == f"{option.default:g}"


def test_it_has_every_metric_and_no_other(server):
    served = set(re.findall(r"# TYPE (gausscore_\w+)", server.exposition()))
    assert {name for name in ROWS if name.startswith("gausscore_")} == served


def test_it_has_every_alert_and_no_other():
    rules = set(re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text()))
    assert {name for name in ROWS if name.startswith("Gausscore")} == rules
