"""Reading triple files with no model: their labels become the entities and relations of a new one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gausscore._column_names import ROLES
from gausscore.errors import InvalidArgument, quote
from gausscore_server.formats.plurals import counted
from gausscore_server.formats.tabular.headers import TABLES
from gausscore_server.formats.tabular.reader import Reader
from gausscore_server.formats.tabular.sheet import Cells, Integers, show
from gausscore_server.formats.tabular.triples import read_triple_cells

_ENOUGH_ROWS = 20  # in a smaller graph, a triple that shares no label with the others is nothing unusual


@dataclass(frozen=True)
class Graph:
    """The (n, 3) ids of each file, and the numbers of entities and relations. Files of ids give no labels."""

    triples: list[NDArray[np.int64]]
    entities: int
    relations: int
    entity_labels: list[str] | None = None
    relation_labels: list[str] | None = None


def read_graph(reader: Reader, paths: Sequence[Path]) -> Graph:
    """Read files that share their entities and relations. Labels are numbered in the order they first appear."""
    files = [read_triple_cells(reader, path) for path in paths]
    by_id = [
        bool(reader.layout.ids) or cells.texts is None or (cells.numeric and reader.layout.ids is None)
        for cells in files
    ]
    kinds = {holds_ids: cells.path for holds_ids, cells in zip(by_id, files, strict=True) if len(cells)}
    if len(kinds) > 1:
        raise InvalidArgument(
            f"{kinds[True]} holds ids, but {kinds[False]} holds labels; if the latter's numbers are ids, pass --ids"
        )
    if True in kinds:
        triples = [reader.resolve(cells, TABLES, ROLES, None).ids for cells in files]
        head, relation, tail = np.max([ids.max(axis=0, initial=-1) for ids in triples], axis=0).tolist()
        for cells in (each for each in files if each.texts is not None and not reader.layout.ids):
            reader.note(cells.path, "took its numbers for ids; --no-ids takes them for labels")
        return Graph(triples, max(head, tail) + 1, relation + 1)
    labels, codes = _merge(reader, files)
    codes = _drop_headers(reader, files, codes, len(labels))
    triples = [np.empty(each.shape, np.int64) for each in codes]
    entities, relations = (_number(labels, codes, triples, columns) for columns in (slice(0, 3, 2), slice(1, 2)))
    for each in (entities, relations):
        _note_lookalikes(reader, each)
    return Graph(triples, len(entities), len(relations), entities.to_pylist(), relations.to_pylist())


def _merge(reader: Reader, files: list[Cells]) -> tuple[pa.Array, list[Integers]]:
    """One array of distinct labels for all files, and each file's codes into it.

    Spellings that differ only in how their accents are composed are one label, which keeps one of them.
    """
    parts = [pa.array([], pa.string()) if cells.texts is None else cells.texts for cells in files]
    texts = pa.concat_arrays(parts)
    encoded = pc.utf8_normalize(texts, "NFD").dictionary_encode()
    merged = encoded.indices.to_numpy()
    # Codes are given in order of appearance, so a label is new wherever the largest code so far grows.
    labels = texts.take(np.flatnonzero(np.diff(np.maximum.accumulate(merged), prepend=-1)))
    if len(others := texts.filter(pc.not_equal(texts, labels.take(merged))).unique()):
        count, first = counted(len(others), "label"), quote(others[0].as_py())
        reader.notes.append(f"took the composed and decomposed spellings of {count}, such as {first}, for the same")
    starts = np.cumsum([0, *map(len, parts)])
    return labels, [merged[start:][cells.codes] for start, cells in zip(starts, files, strict=False)]


def _drop_headers(reader: Reader, files: list[Cells], codes: list[Integers], count: int) -> list[Integers]:
    """Take a file's first line for a header if it shares no label with any other row, while all other rows do.

    That finds a header whatever its words, as the other rows stand in for a model.
    """
    uses = sum(np.bincount(each[1:].ravel(), minlength=count) for each in codes) + np.zeros(count, np.int64)
    suspects = [i for i, each in enumerate(codes) if len(each) and files[i].unit == "line" and not uses[each[0]].any()]
    rows = sum(map(len, codes))
    if rows <= 2 or not suspects or any((uses[each[1:]] == 1).all(axis=1).any() for each in codes):
        return codes
    kept = list(codes)
    for i in suspects:
        cells = files[i]
        line = f"line {cells.lines[0]}, {show([cells.text(0, column) for column in range(3)])},"
        if rows >= _ENOUGH_ROWS and not reader.layout.skip_lines:
            kept[i] = codes[i][1:]
            reader.note(cells.path, f"took {line} for a header, as no other line has any of its words")
        else:
            reader.note(cells.path, f"took {line} for a triple; if it is a header, pass --skip-lines {cells.lines[0]}")
    return kept


def _number(labels: pa.Array, codes: list[Integers], triples: list[NDArray[np.int64]], columns: slice) -> pa.Array:
    """Give ids to the labels in some columns, write them into `triples`, and return those labels."""
    used = pa.chunked_array([each[:, columns].ravel() for each in codes], pa.int32()).unique().to_numpy()
    ids = np.empty(len(labels), np.int64)
    ids[used] = np.arange(len(used))
    for each, out in zip(codes, triples, strict=True):
        out[:, columns] = ids[each[:, columns]]
    return labels.take(used)


def _note_lookalikes(reader: Reader, labels: pa.Array) -> None:
    """Point out labels that may be one label typed in two ways. Only the user can tell, so they stay apart."""
    plain = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(labels, "NFKD")), ". ")
    codes = pc.replace_substring(plain, "\N{RIGHT SINGLE QUOTATION MARK}", "'").dictionary_encode().indices.to_numpy()
    if len(repeats := np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1) == 0)):
        first, second = labels[(codes == codes[repeats[0]]).argmax()].as_py(), labels[repeats[0]].as_py()
        example = f"{quote(second)} and {quote(first)}"
        reader.notes.append(f"kept {counted(len(repeats), 'label')} apart from a nearly equal one, such as {example}")
