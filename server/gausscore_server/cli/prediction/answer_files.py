"""The answers to a file of queries, written as CSV or Parquet a batch at a time."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from gausscore import TopK
from gausscore.results import FORMULA_STARTS


@contextlib.contextmanager
def answer_writer(path: Path, as_parquet: bool) -> Iterator[Callable[[pa.RecordBatch, TopK], int]]:
    """A function that appends queries' answers to a new file, and returns how many of the queries had none.

    A thread writes each batch while the server answers the next.
    """
    with path.open("wb") as file, contextlib.ExitStack() as writers, ThreadPoolExecutor(1) as thread:
        writer, pending = None, thread.submit(lambda: None)

        def write(table: pa.Table) -> None:
            nonlocal writer
            kind = pyarrow.parquet.ParquetWriter if as_parquet else pyarrow.csv.CSVWriter
            writer = writer or writers.enter_context(kind(file, table.schema))
            writer.write_table(table if as_parquet else pa.table(list(map(_inert, table.columns)), table.schema.names))

        def append(queries: pa.RecordBatch, best: TopK) -> int:
            nonlocal pending
            lengths = np.fromiter(map(len, best.ids), np.int64)
            table = _answer_table(queries, best, lengths)
            pending.result()
            pending = thread.submit(write, table)
            return int(np.count_nonzero(lengths == 0))

        yield append
        pending.result()


def _answer_table(queries: pa.RecordBatch, best: TopK, lengths: np.ndarray) -> pa.Table:
    """A row for each answer: its query's keys, and its rank, id, label and score."""
    owners = np.arange(len(lengths)).repeat(lengths)
    columns = {name: queries[name].take(owners) for name in queries.schema.names}
    columns["rank"] = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners] + 1
    columns["id"] = np.concatenate(best.ids)
    if best.labels is not None:
        columns["label"] = pa.array(np.concatenate(best.labels), pa.string())
    return pa.table({**columns, "score": np.concatenate(best.scores)})


def _inert(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text with an apostrophe before whatever a spreadsheet would run as a formula."""
    if not pa.types.is_string(column.type):
        return column
    is_formula = pc.is_in(pc.utf8_slice_codeunits(column, 0, 1), pa.array(FORMULA_STARTS))
    if not pc.any(is_formula).as_py():
        return column
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
