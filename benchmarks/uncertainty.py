"""What the variances of the default models tell about their mistakes, and how well such a model classifies triples.

`python -m benchmarks.uncertainty FOLDER` keeps the models that `gausscore train` makes in that folder, and reuses them.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.metrics import roc_auc_score

from benchmarks.measure import WN18RR, heading, row, skip, verdict
from gausscore_server import embedded

GRAPHS = {"WN18RR": "wn18rr", "FB15k-237": "fb15k237", "CoDEx-S": "codex-s"}
ACCURACY_TARGET = 0.83


def command(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "gausscore", *map(str, arguments), "--json"]))


def trained(data, folder):
    if not (path := folder / f"{data.name}.safetensors").exists():
        command("train", data / "train.txt", path, "--valid", data / "valid.txt")
    return path


def as_ids(model, path):
    """A file's triples, without those that have a label which the model lacks."""
    labels = np.loadtxt(path, str, delimiter="\t", comments=None)
    found = model.look_up(labels.ravel())
    ids = np.where([False, True, False], found.relations.reshape(-1, 3), found.entities.reshape(-1, 3))
    return ids[(ids >= 0).all(1)]


def partial_correlation(x, y, held):
    """Spearman's correlation of x and y, once what `held` explains is taken out of both."""
    (_, xy, xh), (_, _, yh), _ = stats.spearmanr(np.column_stack([x, y, held])).statistic
    return (xy - xh * yh) / np.sqrt((1 - xh**2) * (1 - yh**2))


def measure(model, data):
    """A column of the table. Each test triple makes a head query and a tail query, in the order of `Report.both`."""
    train, valid, test = (as_ids(model, data / f"{name}.txt") for name in ("train", "valid", "test"))
    contents, ranks = model.read(), model.evaluate(test, known=valid).both.ranks
    entity, relation = (np.log(table.variance).mean(1) for table in (contents.entities, contents.relations))
    degree = np.bincount(train[:, ::2].ravel(), minlength=len(entity))
    heads, relations, tails = test.T
    given, target, asked = np.append(tails, heads), np.append(heads, tails), np.append(2 * relations + 1, 2 * relations)
    found = (
        model.top_k(**side, relations=relations, k=10, labels=False) for side in ({"tails": tails}, {"heads": heads})
    )
    best = np.vstack([each.scores for each in found])
    # The simplest rival of a variance: how often the same relation and side were missed on the validation triples.
    was_missed = model.evaluate(valid).both.ranks > 10
    was_asked = np.append(2 * valid[:, 1] + 1, 2 * valid[:, 1])
    misses, tries = (np.bincount(was_asked, weights, len(relation)) for weights in (was_missed, None))
    record = (misses + was_missed.mean()) / (tries + 1)
    return {
        "ρ: an entity's variance and its degree": stats.spearmanr(entity, degree).statistic,
        "ρ: the target's variance and its rank": stats.spearmanr(entity[target], ranks).statistic,
        "The same, at equal degree": partial_correlation(entity[target], ranks, degree[target]),
        "ρ: the given entity's variance and the target's rank": stats.spearmanr(entity[given], ranks).statistic,
        "AUC of a miss, from the given entity's variance": roc_auc_score(ranks > 10, entity[given]),
        "AUC of a miss, from the relation's variance": roc_auc_score(ranks > 10, relation[asked]),
        "AUC of a miss, from a small lead of the best score over the 10th": roc_auc_score(
            ranks > 10, best[:, -1] - best[:, 0]
        ),
        "AUC of a miss, from the relation's misses in validation": roc_auc_score(ranks > 10, record[asked]),
    }


def classify(path, data):
    files = {"valid": "valid", "valid-false": "valid_negatives", "test": "test", "test-false": "test_negatives"}
    found = command("classify", path, *(f"--{option}={data / name}.txt" for option, name in files.items()))
    figures = "accuracy", "f1", "roc_auc", "brier_score", "calibration_error"
    heading(
        "Triple classification on CoDEx-S", "Accuracy", "F1", "ROC AUC", "Brier score", "Calibration error", "Target"
    )
    target = verdict(f"accuracy {ACCURACY_TARGET}", found["accuracy"] >= ACCURACY_TARGET)
    row(*(f"{found[name]:.3f}" for name in figures), target)


def main(folder):
    columns = {}
    for title, name in GRAPHS.items():
        if not (data := WN18RR.parent / name).is_dir():
            skip(title, f"{data} is absent")
            continue
        with embedded(files={"model": trained(data, folder)}) as client:
            columns[title] = measure(client.model("model"), data)
    heading("Variances and mistakes; a miss is a filtered rank above 10", "Measure", *columns)
    for name in next(iter(columns.values()), ()):
        row(name, *(f"{column[name]:.2f}" for column in columns.values()))
    if "CoDEx-S" in columns:
        classify(trained(data := WN18RR.parent / "codex-s", folder), data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary))
