"""`gausscore predict`, against answers worked out by hand."""

import numpy as np
import pandas as pd
import pytest

from gausscore import AsyncModel, Gaussian, Model
from tests.commands import gausscore


def labels(outcome):
    return [answer["label"] for answer in outcome.json["answers"]]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("--head a --relation next -k 3", ["c", "a", "d"]),
        ("--head a --relation next -k 3 --keep-known", ["b", "c", "a"]),
        ("--tail d --relation next -k 99999999999999999999", ["c", "d", "b", "a", "Eastbourne"]),
        ("--head c --tail c", ["same", "next"]),
        ("--head 0 --relation 0 --ids -k 1", ["c"]),
    ],
)
def test_answers_come_best_first(line, query, expected):
    assert labels(gausscore("predict", *line, *query.split(), "--json")) == expected


def test_an_answer_has_its_rank_id_label_and_score(line, write):
    query = "predict", *line, "--head", "a", "--relation", "next", "--candidates", write("some.txt", "Eastbourne\nd\n")
    first, second = gausscore(*query, "--json").json["answers"]
    assert first == {"rank": 1, "id": 3, "label": "d", "score": pytest.approx(-(2.9**2) / 2)}
    assert second["label"] == "Eastbourne"
    assert gausscore(*query).out.splitlines()[2].split() == ["1", "d", "-4.2050"]


def test_an_items_neighbours_leave_it_out_and_their_labels_stay_text(client, server):
    items = ["x", "[bold red]y[/] :smile:", "\x1b[2Jz\n"]
    client.put_model(
        "items", entities=Gaussian([[0.0], [1], [3]], [1, 1, 1]), similarity="wasserstein", entity_labels=items
    )
    query = "predict", "items", "--server", server.target, "--item", "x"
    assert labels(gausscore(*query, "--json")) == items[1:]
    assert labels(gausscore(*query, "--keep-known", "--json")) == items
    table = gausscore(*query).out
    assert items[1] in table and r"\x1b[2Jz\n" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a\tnext\nd\tsame\n", []),
        ("a next ?\nd same ?\n", []),
        ("note,relation,head\nx,next,a\ny,same,d\n", []),
        ("next,a\nnext,z\nsame,d\n", ["--columns", "rh", "--skip-unknown"]),
    ],
)
@pytest.mark.parametrize(("name", "read"), [("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)])
def test_a_file_of_queries_gives_a_row_for_each_answer(
    line, write, tmp_path, monkeypatch, content, options, name, read
):
    monkeypatch.setattr("gausscore_server.cli.commands.predict._BATCH_QUERIES", 1)
    files = "--queries", write("queries.txt", content), "--output", tmp_path / name
    assert gausscore("predict", *line, *files, "-k", 2, *options, "--json").json["queries"] == 2
    answers = read(tmp_path / name)
    assert list(answers) == ["head", "relation", "rank", "id", "label", "score"]
    assert answers.iloc[:, :5].values.tolist() == [
        ["a", "next", 1, 2, "c"],
        ["a", "next", 2, 0, "a"],
        ["d", "same", 1, 3, "d"],
        ["d", "same", 2, 2, "c"],
    ]


def test_queries_for_heads_relations_and_items_are_told_by_their_keys(line, client, server, write, tmp_path):
    def best(model, content):
        files = "--queries", write("queries.txt", content), "--output", tmp_path / "out.csv", "--overwrite"
        assert gausscore("predict", *model, *files, "-k", 1).status == 0
        return pd.read_csv(tmp_path / "out.csv")["label"].tolist()

    assert best(line, "next d\n") == best(line, "? next d\n") == ["c"]
    assert best(line, "c c\n") == ["same"]
    items = Gaussian([[0.0], [1], [3]], [1, 1, 1])
    client.put_model("formulas", entities=items, similarity="wasserstein", entity_labels=["x", "=y", "z"])
    assert best(("formulas", "--server", server.target), "item\nx\n=y\n") == ["'=y", "x"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a next\nb next\nb nxt\n", [], "line 3: the relation is 'nxt'"),
        ("a next b\n", [], "line 1: ('a', 'next', 'b') is no query"),
        ("a next ?\n" * 200 + "a next b\n", [], "line 201: this row gives the tail"),
        ("0 1\n", ["--ids"], "may be read as --columns hr or --columns rt or --columns ht"),
    ],
    ids=range(4),
)
def test_a_bad_file_of_queries_leaves_no_output(line, write, tmp_path, content, options, message):
    files = "--queries", write("queries.txt", content), "--output", tmp_path / "out.csv"
    assert message in gausscore("predict", *line, *files, *options).error
    assert [path.name for path in tmp_path.iterdir()] == ["queries.txt"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("--head a", "give two of --head, --relation and --tail"),
        ("--item a", "line has relations"),
        ("--head eastbourne --relation next", "--head is 'eastbourne', which is no entity of the model; did you mean"),
        ("--head a --relation nxt", "--relation is 'nxt', which is no relation"),
        ("--head a --relation 0 --ids", "--head is 'a'; with --ids"),
        ("--tail 5 --relation 0 --ids", "--tail is 5; the model's entity ids run from 0 to 4"),
    ],
)
def test_a_bad_query_names_its_option(line, query, message):
    assert message in gausscore("predict", *line, *query.split()).error


@pytest.fixture
def in_parts(monkeypatch):
    """Files are read a few rows at a time, as a large one is."""
    monkeypatch.setattr("gausscore_server.formats.tabular.source._BLOCK_CHARACTERS", 40)
    monkeypatch.setattr("gausscore_server.formats.tabular.binary._BATCH_CELLS", 12)
    monkeypatch.setattr("gausscore_server.cli.commands.predict._BATCH_QUERIES", 4)


@pytest.mark.parametrize("name", ["queries.csv", "queries.csv.gz", "queries.parquet", "queries.npy"])
def test_a_file_that_is_read_in_parts_is_answered_whole_and_in_order(line, in_parts, tmp_path, name):
    heads, path, best = [0, 3, 1, 4] * 8, tmp_path / name, ["a", "b", "c", "d", "Eastbourne"]
    frame = pd.DataFrame({"head": [best[head] for head in heads], "relation": "same"})
    if name.endswith("npy"):
        np.save(path, np.column_stack([heads, [1] * 32]))
    else:
        (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(path, index=False)
    files = "--queries", path, "--output", tmp_path / "out.parquet", "--columns", "hr"
    assert gausscore("predict", *line, *files, "-k", 1, "--json").json["queries"] == 32
    assert pd.read_parquet(tmp_path / "out.parquet")["id"].tolist() == heads


def test_what_comes_late_in_a_file_is_read_as_it_would_be_at_the_start(line, in_parts, write, tmp_path):
    content = "a,same\n" * 20 + '"d",same\n' + "z,same\n" * 20 + " b ,same\n"
    command = "predict", *line, "--queries", write("queries.csv", content), "--output", tmp_path / "out.csv", "-k", 1
    assert "line 22: the head is 'z'" in gausscore(*command).error
    assert [path.name for path in tmp_path.iterdir()] == ["queries.csv"]
    outcome = gausscore(*command, "--skip-unknown", "--json")
    assert outcome.json["skipped"] == 20 and "skipped 20 rows in all, the first on line 22" in outcome.err
    assert pd.read_csv(tmp_path / "out.csv")["label"].tolist() == ["a"] * 20 + ["d", "b"]


def test_a_failure_after_some_answers_names_its_line_and_leaves_no_output(client, server, in_parts, write, tmp_path):
    items = Gaussian([[0.0], [1], [3]], [1, 1, 1])
    client.put_model("shrunk", entities=items, similarity="wasserstein").update(remove=[1])
    files = "--queries", write("queries.txt", "0\n" * 30 + "1\n"), "--output", tmp_path / "out.csv"
    command = "predict", "shrunk", "--server", server.target, *files
    assert "queries.txt, line 31: " in gausscore(*command).error
    assert [path.name for path in tmp_path.iterdir()] == ["queries.txt"]
    assert gausscore(*command, "--skip-unknown", "--json").json["unanswered"] == 1
    assert pd.read_csv(tmp_path / "out.csv")["id"].tolist() == [2] * 30


@pytest.mark.parametrize("command", ["predict --head a --relation next", "bench --seconds 0.05 --warmup 0"])
def test_recall_goes_with_every_query(line, monkeypatch, command):
    asked = set()
    for model in (Model, AsyncModel):

        def top_k(self, *, send=model.top_k, **arguments):
            asked.add(arguments["recall"])
            return send(self, **arguments)

        monkeypatch.setattr(model, "top_k", top_k)
    name, *options = command.split()
    for option, expected in (([], None), (["--recall", 0.9], 0.9)):
        asked.clear()
        assert gausscore(name, *line, *options, *option).status == 0
        assert asked == {expected}
    for wrong in (0, 99, "nan"):
        assert "above 0 and at most 1" in gausscore(name, *line, *options, "--recall", wrong).error
