"""`gausscore classify`, on towns in a line, where near means true."""

import pandas as pd
import pytest

from tests.commands import gausscore
from tests.graphs import in_order

SETS = {
    "valid": "a\tsame\ta\nb\tsame\tb\na\tnext\tb\n",
    "valid-false": "a\tsame\tEastbourne\nEastbourne\tnext\ta\nb\tsame\tEastbourne\n",
    "test": "c\tsame\tc\nb\tnext\tc\n",
    "test-false": "Eastbourne\tnext\tb\n",
}


@pytest.fixture
def files(write):
    def options(**changed):
        return [part for name, text in (SETS | changed).items() for part in (f"--{name}", write(f"{name}.txt", text))]

    return options


def test_each_test_triple_gets_a_probability(line, files, tmp_path):
    report = gausscore("classify", *line, *files(), "--output", tmp_path / "out.csv", "--json").json
    assert (report["accuracy"], report["f1"], report["roc_auc"], report["fallback_triples"]) == (1, 1, 1, 3)
    rows = pd.read_csv(tmp_path / "out.csv")
    assert rows[["head", "relation", "tail", "truth", "predicted"]].values.tolist() == [
        ["c", "same", "c", 1, 1],
        ["b", "next", "c", 1, 1],
        ["Eastbourne", "next", "b", 0, 0],
    ]
    assert rows["score"].tolist() == pytest.approx([0, -(0.1**2) / 2, -(8.1**2) / 2], abs=1e-4)
    assert report["brier_score"] == pytest.approx(((rows["probability"] - rows["truth"]) ** 2).mean())
    assert "already exists" in gausscore("classify", *line, *files(), "--output", tmp_path / "out.csv").error
    assert (
        "would overwrite the input" in gausscore("classify", *line, *files(), "--output", tmp_path / "test.txt").error
    )


def test_one_file_that_marks_its_triples_serves_as_both(line, files, write):
    marked = write("all.txt", SETS["valid"].replace("\n", "\t1\n") + SETS["valid-false"].replace("\n", "\t-1\n"))
    options = [part for name in SETS for part in (f"--{name}", marked)]
    outcome = gausscore("classify", *line, *options, "--columns", "head,relation,tail,label")
    assert outcome.out.splitlines()[2].split()[0] == "1.0000" and "3 true and 3 false" in outcome.out


def test_unknown_labels_and_empty_files_are_refused_or_counted(line, files):
    options = files(test="c\tsame\tc\nc\tsame\tz\n")
    assert "test.txt, line 2: the tail is 'z'" in gausscore("classify", *line, *options).error
    assert gausscore("classify", *line, *options, "--skip-unknown", "--json").json["skipped"]["test"] == 1
    assert "valid.txt has no true triples" in gausscore("classify", *line, *files(valid="")).error


def test_labels_stay_text_in_a_spreadsheet(client, server, files, tmp_path):
    in_order([1, 0], entity_labels=["=x", "@y"], relation_labels=["r"]).put(client)
    options = files(**{name: "=x\tr\t@y\n" if "false" in name else "=x\tr\t=x\n" for name in SETS})
    assert (
        gausscore("classify", "graph", "--server", server.target, *options, "--output", tmp_path / "o.csv").status == 0
    )
    assert pd.read_csv(tmp_path / "o.csv")["tail"].tolist() == ["'=x", "'@y"]
