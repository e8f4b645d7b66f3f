"""The commands of docs/tutorial-paper.md run as they are written, on a made-up graph."""

import re
import shlex
from pathlib import Path

import numpy as np

from tests.commands import gausscore

PAGE = Path(__file__).parents[1] / "docs" / "tutorial-paper.md"


def write_graph(folder):
    """Sixty towns in six counties. Towns are near those of their own county, and a false triple crosses a border."""
    facts = [(i, "in", i) for i in range(60)]
    facts += [(i, "near", j) for i in range(60) for j in range(i % 6, 60, 6) if i != j]
    facts = [facts[at] for at in np.random.default_rng(0).permutation(len(facts))]
    for name, rows in {"valid": facts[:50], "test": facts[50:100], "train": facts[100:]}.items():
        for suffix, step in (("", 0), ("_negatives", 1)):
            tails = (f"county {(j + step) % 6}" if r == "in" else f"town {(j + step) % 60}" for _, r, j in rows)
            lines = (f"town {i}\t{r}\t{tail}\n" for (i, r, _), tail in zip(rows, tails, strict=True))
            (folder / f"{name}{suffix}.txt").write_text("".join(lines))


def figure(outcome, row, column):
    """A number in a printed table, from the first line that matches `row`."""
    return float(next(line for line in outcome.out.splitlines() if re.match(row, line)).split()[column])


def test_the_tutorial_gives_a_papers_tables(tmp_path, monkeypatch):
    write_graph(tmp_path)
    monkeypatch.chdir(tmp_path)
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)).replace("\\\n", "")
    outcomes = [gausscore(*shlex.split(line.removeprefix("gausscore "))) for line in script.splitlines()]
    assert [each.err for each in outcomes if each.status] == []
    _, _, links, comparison, relations, classes = outcomes
    assert figure(links, "both", 1) == figure(comparison, "MRR", 1) > 0.5
    assert "Relation type" in links.out and "95% from" in links.out
    assert figure(relations, "relation", 1) > 0.75
    assert figure(classes, r" +\d", 0) > 0.9
    assert len((tmp_path / "probabilities.csv").read_text().splitlines()) == 101
