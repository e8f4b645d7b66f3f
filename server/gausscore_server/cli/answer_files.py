"""The answers to a file of queries, written as CSV or Parquet a batch at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from gausscore import TopK

_FORMULA = r"^([=+\-@\t\r])"


def answer_table(queries: dict[str, NDArray[Any]], best: TopK) -> pa.Table:
    """A row for each answer: its query's keys, and its rank, id, label and score."""
    lengths = np.array(list(map(len, best.ids)))
    owners = np.arange(len(lengths)).repeat(lengths)
    columns = {name: pa.array(keys).take(owners) for name, keys in queries.items()}
    columns["rank"] = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners] + 1
    columns["id"] = np.concatenate(best.ids)
    if best.labels is not None:
        columns["label"] = pa.array(np.concatenate(best.labels), pa.string())
    return pa.table({**columns, "score": np.concatenate(best.scores)})


@contextlib.contextmanager
def answer_writer(path: Path, as_parquet: bool) -> Iterator[Callable[[pa.Table], None]]:
    """A function that appends tables to a new file. The first table sets its columns."""
    with contextlib.ExitStack() as stack:
        file, writer = stack.enter_context(path.open("wb")), None

        def write(table: pa.Table) -> None:
            nonlocal writer
            kind = pyarrow.parquet.ParquetWriter if as_parquet else pyarrow.csv.CSVWriter
            writer = writer or stack.enter_context(kind(file, table.schema))
            writer.write_table(table if as_parquet else pa.table(list(map(_inert, table.columns)), table.schema.names))

        yield write


def _inert(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text with an apostrophe before whatever a spreadsheet would run as a formula."""
    return pc.replace_substring_regex(column, _FORMULA, r"'\1") if pa.types.is_string(column.type) else column
