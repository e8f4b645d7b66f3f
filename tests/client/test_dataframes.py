"""pandas, Polars and Arrow data give the answers that plain lists give, and their names and indexes count."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from gausscore import Gaussian, InvalidArgument
from tests.graphs import Graph, in_order

GRAPH = Graph.random(labelled=True)
IDS = np.array([[0, 0, 1], [2, 1, 3], [4, 1, 0]])
LABELS = np.array(GRAPH.triple_keys(IDS))


def chunked(cells):
    whole = pa.array(cells)
    return pa.chunked_array([whole[:1], whole[1:]])


COLUMNS = {
    "pandas": pd.Series,
    "pandas on Arrow": lambda cells: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(cells))),
    "Polars": pl.Series,
    "Arrow": pa.array,
    "Arrow in chunks": chunked,
    "a slice of Arrow": lambda cells: pa.array([cells[-1], *cells])[1:],
}
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas, categorical": lambda columns: pd.DataFrame(columns).astype("category"),
    "pandas on Arrow": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "MultiIndex": lambda columns: pd.MultiIndex.from_frame(pd.DataFrame(columns)),
    "records": lambda columns: pd.DataFrame(columns).to_records(index=False),
    "Polars": pl.DataFrame,
    "Polars, categorical": lambda columns: pl.DataFrame(columns).cast({pl.String: pl.Categorical}),
    "Polars structs": lambda columns: pl.DataFrame(columns).to_struct(),
    "Arrow": lambda columns: pa.table({name: chunked(cells) for name, cells in columns.items()}),
    "Arrow, dictionaries": lambda columns: pa.table({n: chunked(c).dictionary_encode() for n, c in columns.items()}),
    "Arrow batch": pa.record_batch,
    "Arrow structs": lambda columns: pa.table(columns).to_struct_array(),
}
each_column = pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
each_frame = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)


@pytest.fixture(scope="module")
def model(client):
    return GRAPH.put(client, "dataframes")


def named(keys, **more):
    heads, relations, tails = keys.T.tolist()
    return {"object": tails, "predicate": relations, "subject": heads, **more}


@each_frame
@pytest.mark.parametrize("keys", [IDS, LABELS], ids=["ids", "labels"])
def test_column_names_say_which_is_the_head(model, frame, keys):
    triples = frame(named(keys, weight=[0.5, 1.0, 0.0]))
    assert model.evaluate(triples).triples.tolist() == keys.tolist()
    assert np.array_equal(model.score(triples), model.score(*IDS.T))
    assert np.array_equal(model.hard_negatives(triples).ids, model.hard_negatives(IDS).ids)


@each_frame
def test_known_triples_may_be_one_frame_or_several(client, frame):
    for known in (frame(named(IDS * [1, 0, 1])), [frame(named(IDS[:2] * [1, 0, 1])), [[4, 0, 0]]]):
        uploaded = in_order([5, 4, 3, 2, 1], known=known).put(client)
        assert sorted(uploaded.read().known.tolist()) == [[0, 0, 1], [2, 0, 3], [4, 0, 0]]


@each_frame
@pytest.mark.parametrize(
    ("name", "true", "false"), [("label", 1, -1), ("y", 1, 0), ("is_true", "yes", "no"), ("kept", True, False)]
)
def test_a_false_triple_is_never_taken_for_true(model, frame, name, true, false):
    assert model.evaluate(frame(named(IDS, **{name: [true] * 3}))).triples.tolist() == IDS.tolist()
    mixed = frame(named(IDS, **{name: [true, false, true]}))
    for ask in (lambda: model.evaluate(mixed), lambda: model.evaluate(IDS, known=mixed)):
        with pytest.raises(InvalidArgument, match=f"'{name}' of .* marks some triples as false"):
            ask()


def test_columns_keep_their_order_only_if_no_name_contradicts_it(model):
    for names in (["a", "b", "c"], ["drug", "relation", "target"]):
        assert model.evaluate(pd.DataFrame(IDS, columns=names)).triples.tolist() == IDS.tolist()
    for names in (["drug", "disease", "relation"], ["drug", "relation", "source"]):
        with pytest.raises(InvalidArgument, match="name three of its columns head, relation and tail"):
            model.evaluate(pd.DataFrame(IDS, columns=names))


@each_column
@pytest.mark.parametrize("keys", [IDS, LABELS], ids=["ids", "labels"])
def test_columns_serve_as_keys_and_as_triples(model, column, keys):
    assert np.array_equal(model.score(*map(column, keys.T.tolist())), model.score(*IDS.T))
    assert model.evaluate(column(keys.tolist())).triples.tolist() == keys.tolist()
    options = (
        {"candidates": keys[:, 0].tolist(), "known": keys[::-1].tolist()},
        {"tail_negatives": keys[:, ::2].tolist()},
    )
    for plain in options:
        expected = model.evaluate(IDS, **plain).both
        assert model.evaluate(IDS, **{name: column(cells) for name, cells in plain.items()}).both == expected


@each_column
@pytest.mark.parametrize("lists", [[[1, 2], [3, 4]], [[1, 2], [3]], [[], [3]], [["b"], ["c", "d"]], [["b"], ["c"]]])
def test_a_column_of_lists_gives_each_query_its_own(client, column, lists):
    ordered = in_order([5, 4, 3, 2, 1], entity_labels=list("abcde")).put(client)
    ids = [["abcde".index(key) if isinstance(key, str) else key for key in keys] for keys in lists]
    assert [list(best) for best in ordered.top_k(heads=[0, 0], relations=0, candidates=column(lists)).ids] == ids
    assert [list(best) for best in ordered.hard_negatives([[0, 0, 0]] * 2, candidates=column(lists)).ids] == ids
    rest = ordered.top_k(heads=[0, 0], relations=0, exclude=column(lists)).ids
    assert [list(best) for best in rest] == [[i for i in range(5) if i not in keys] for keys in ids]


@each_column
def test_columns_of_vectors_serve_as_gaussians_and_as_scores(client, column):
    means, stds = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], [[1.0, 2.0], [0.5, 1.0], [3.0, 1.0]]
    items = Gaussian(column(means), std=column(stds))
    contents = client.put_model("vectors", entities=items, similarity="kl", entity_labels=column(list("abc"))).read()
    assert (contents.entities.mean.tolist(), contents.entity_labels) == (means, ["a", "b", "c"])
    assert contents.entities.variance.tolist() == items.variance.tolist() == [[1, 4], [0.25, 1], [9, 1]]
    assert client.metrics(column(stds), column([[True, False]] * 3)).mean_rank == pytest.approx(5 / 3)


@each_frame
def test_a_frame_of_numbers_is_a_matrix(client, frame):
    assert client.metrics(frame({"a": [1, 3], "b": [2.5, 0.5]})).mean_rank == 1.5


@pytest.mark.parametrize("column", [*COLUMNS.values(), pd.array, pd.Categorical])
def test_a_missing_value_is_refused_with_its_row(model, column):
    with pytest.raises(InvalidArgument, match="heads has no value in row 1"):
        model.score(column([LABELS[0, 0], None]), 0, 0)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["c", "a", "b"], index=[2, 0, 1]),
        pd.Series({"c": 2, "a": 0, "b": 1}),
        pd.Series(["a", "b", "c"], index=[1, 5, 7]),  # as a filter leaves it
        pl.DataFrame({"name": ["a", "b", "c"]}),
    ],
)
def test_the_index_of_a_series_of_labels_counts(client, labels):
    assert in_order([3, 2, 1], entity_labels=labels).put(client).read().entity_labels == ["a", "b", "c"]


def test_an_index_that_is_neither_ids_nor_in_order_is_refused(client):
    with pytest.raises(InvalidArgument, match="entity_labels is a Series with ids as index"):
        in_order([3, 2, 1], entity_labels=pd.Series(["c", "a", "b"], index=[7, 1, 5])).put(client)


def test_ids_that_contradict_the_index_of_the_means_are_refused(client):
    rows, ids = Gaussian(pd.DataFrame([[1.0], [2.0]], index=["b", "a"]), [1, 1]), pd.Series({"a": 0, "b": 1})
    with pytest.raises(InvalidArgument, match="entity_labels gives ids that differ"):
        client.put_model("refused", entities=rows, similarity="kl", entity_labels=ids)


def test_columns_of_one_frame_stay_together_however_each_is_sorted(client):
    table = pd.DataFrame({"name": ["a", "b", "c"], "center": [[1.0], [2.0], [3.0]], "spread": [1.0, 2.0, 3.0]})
    shuffled = table.iloc[[2, 0, 1]]
    for one, other in ((shuffled, shuffled), (shuffled, table), (table, shuffled)):
        rows = Gaussian(one.center, other.spread)
        model = client.put_model("sorted", entities=rows, similarity="kl", entity_labels=other.name)
        for version in (model, model.update(entities=(other.name, rows))):
            stored = version.embeddings(entities=["a", "b", "c"])
            assert stored.mean.tolist() == stored.variance.tolist() == [[1], [2], [3]]


def test_a_series_from_groupby_gives_each_relation_its_candidates(model):
    grouped = pd.DataFrame({"relation": [1, 0, 1], "tail": [2, 5, 6]}).groupby("relation")["tail"].apply(list)
    assert model.evaluate(IDS, tail_candidates=grouped).tail.candidates.tolist() == [2, 3, 3]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, pd.Series, pl.Series, pa.array])
def test_a_mask_is_never_read_as_the_ids_0_and_1(model, dtype, convert):
    mask = convert((np.arange(len(GRAPH.entity_labels)) % 2).astype(dtype))
    for ask in (
        lambda: model.top_k(heads=0, relations=0, candidates=mask),
        lambda: model.top_k(heads=[0], relations=0, exclude=[mask]),
        lambda: model.score_candidates(heads=0, relations=0, candidates=mask),
        lambda: model.evaluate(IDS, candidates=mask),
        lambda: model.evaluate(IDS, head_candidates={0: mask}),
    ):
        with pytest.raises(InvalidArgument, match="flatnonzero gives the ids that a mask selects"):
            ask()


def test_the_client_imports_none_of_these_libraries():
    check = "import sys, gausscore; assert not {'pandas', 'polars', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
